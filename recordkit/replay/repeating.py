"""Wrappers that repeat each action and sum the rewards, as TorchRL's ``frame_skip`` does.

Each class is defined in a function, so that its library is imported only when it is needed.
"""

from __future__ import annotations

from typing import Any


def repeating_gymnasium(env: Any, count: int) -> Any:
    import gymnasium

    class Repeat(gymnasium.Wrapper):
        """A Gymnasium env whose step is ``count`` steps of the env within."""

        def step(self, action: Any) -> Any:
            total = 0.0
            for _ in range(count):
                observation, reward, terminated, truncated, info = self.env.step(action)
                total += float(reward)
                if terminated or truncated:
                    break
            return observation, total, terminated, truncated, info

    return Repeat(env)


def repeating_dm_env(env: Any, count: int) -> Any:
    import dm_env  # type: ignore[import-untyped]

    class Repeat(dm_env.Environment):
        """A dm_env whose step is ``count`` steps of the env within."""

        def __init__(self) -> None:
            self._env, self.action_repeat = env, count

        def __getattr__(self, name: str) -> Any:
            return getattr(env, name)

        def reset(self) -> Any:
            return env.reset()

        def step(self, action: Any) -> Any:
            total = 0.0
            for _ in range(count):
                result = env.step(action)
                if result.first():  # A step after the end is a reset, which has no reward.
                    return result
                total += result.reward
                if result.last():
                    break
            return result._replace(reward=total)

        def observation_spec(self) -> Any:
            return env.observation_spec()

        def action_spec(self) -> Any:
            return env.action_spec()

        def close(self) -> None:
            env.close()

    return Repeat()
