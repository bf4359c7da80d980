"""Records PettingZoo's envs, parallel and turn-based. Each agent's values are under its name."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key
from recordkit.envs.describe import description
from recordkit.envs.feed import FLAGS, as_tensordict, under_next, with_flags
from recordkit.envs.leaves import SpaceLeaves, info_leaves, own_copy
from recordkit.envs.parts import Parts
from recordkit.envs.probe import LocalInspector, probe
from recordkit.envs.proxy import Adapter
from recordkit.envs.rendering import latest_picture, renderer
from recordkit.envs.tracking import tracker_for
from recordkit.tape.recorder import NOTHING
from recordkit.tape.rows import extended
from recordkit.tape.source import RESERVED, Row, Source

Values = dict[Key, Any]
_TURN: Key = ("turn",)


class _Agent:
    """One agent's keys."""

    def __init__(self, env: Any, agent: Any) -> None:
        is_taken = str(agent) in RESERVED | {*_TURN, ""}
        self.name = f"agent_{agent}" if is_taken else str(agent)
        self.observations = SpaceLeaves("observation", env.observation_space(agent))
        self.actions = SpaceLeaves("action", env.action_space(agent))

    def under(self, values: Mapping[Key, Any]) -> Values:
        return {(self.name, *key): value for key, value in values.items()}

    def observed(self, observation: Any) -> Values:
        if observation is None:
            return {}
        return self.under(dict(zip(*self.observations.split(observation), strict=True)))

    def acted(self, action: Any) -> Values:
        if action is None:
            return {}
        return self.under(dict(zip(*self.actions.split(own_copy(action)), strict=True)))


class _PettingZoo(Adapter):
    """The base of PettingZoo's adapters.

    An episode lasts until no agent is left. An agent's keys are missing while it is away.
    """

    def __init__(self, env: Any, parts: Parts) -> None:
        super().__init__(env, parts)
        traits = probe(LocalInspector(env))
        self._traits = replace(traits, name=getattr(env, "metadata", {}).get("name", traits.name))
        draw = renderer(env, lambda env, _: [latest_picture(env)])
        source = Source(
            fps=traits.fps,
            observation_keys=frozenset(FLAGS),
            render=None if traits.renderer == "none" else draw,
            prefers_render=parts.prefers_render,
            track=tracker_for(env, ()),
        )
        self._source = replace(with_flags(source), reward_keys=(), action_keys=())
        self._agents: dict[Any, _Agent] = {}
        self._describe([self._agent(each) for each in getattr(env, "possible_agents", ())])
        # What the agents see now, if known.
        self._observed: Values | None = None
        self._group.bind(self._source, self._tape)

    def _describe(self, agents: list[_Agent]) -> None:
        observations = {k: v for a in agents for k, v in a.under(a.observations.spaces).items()}
        actions = {k: v for a in agents for k, v in a.under(a.actions.spaces).items()}
        header = description(self.env, self._traits, observations, actions)
        names = {"agents": [agent.name for agent in agents]} if agents else {}
        self._source.description = header | {"names": names}

    def _agent(self, label: Any) -> _Agent:
        """An agent that is met for the first time adds its keys to the source."""
        if label not in self._agents:
            agent, source = _Agent(self.env, label), self._source
            observed, reward = (
                agent.under(agent.observations.dtypes),
                ("next", agent.name, "reward"),
            )
            scalars: Values = dict.fromkeys(
                under_next([(agent.name, *key) for key in FLAGS]), np.dtype(bool)
            )
            scalars[reward] = np.dtype("f4")
            outputs = {("next", *key): dtype for key, dtype in observed.items()}
            acted = agent.under(agent.actions.dtypes)
            source.dtypes = {**source.dtypes, **observed, **outputs, **acted, **scalars}
            source.scalar_keys |= scalars.keys()
            source.observation_keys |= agent.under(agent.observations.spaces).keys()
            source.action_keys += ((agent.name, "action"),)
            source.reward_keys += (reward,)
            self._agents[label] = agent
        return self._agents[label]

    def _observe(self) -> Row:
        if self._observed is None:
            return NOTHING
        return _row(self._observed | dict.fromkeys(FLAGS, False))

    def _outcome(self, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> Values:
        found: Values = {}
        for label in rewards:
            agent = self._agent(label)
            flags = bool(terminations.get(label)), bool(truncations.get(label))
            found |= agent.under(dict(zip(FLAGS, (*flags, any(flags)), strict=True)))
            found[agent.name, "reward"] = rewards[label]
        for label in infos.keys() & self._agents.keys() if self.parts.info_keys else ():
            agent = self._agents[label]
            taken = RESERVED | {key[0] for key in agent.observations.keys}
            entries, _ = info_leaves(infos[label], self.parts.info_keys, (), taken)
            self._tape.outputs_seen.update(key[0] for key in entries)
            found |= agent.under(entries)
        return found

    def _record_step(
        self, inputs: Values, outputs: Values, is_over: bool, is_terminated: bool
    ) -> None:
        flags = (is_over and is_terminated, is_over and not is_terminated, is_over)
        outputs |= dict(zip(FLAGS, flags, strict=True))
        step = inputs | {("next", *key): value for key, value in outputs.items()}
        for_trigger = functools.partial(as_tensordict, step, self._source)
        self._group.step(*_row(step), None, for_trigger if self._group.has_trigger else None)


def _row(values: Values) -> Row:
    return extended((), tuple(values)), list(values.values())


def _merged(parts: Iterable[Values]) -> Values:
    return {key: value for part in parts for key, value in part.items()}


class Parallel(_PettingZoo):
    """The adapter for a ``ParallelEnv``, where all agents act in each step."""

    def _see(self, observations: Mapping[Any, Any]) -> Values:
        known = self._agents.keys() | self.env.agents  # An env may add entries for no agent.
        labels = [label for label in observations if label in known]
        self._observed = _merged(self._agent(each).observed(observations[each]) for each in labels)
        return self._observed

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        with self._call:
            self._group.before_reset()
            self._observed = None
            result = self.env.reset(*args, **kwargs)
            self._see(result[0])
            self._group.reset(self._observe)
        return result

    def step(self, actions: Mapping[Any, Any]) -> Any:
        if not getattr(self.env, "agents", None):  # It will refuse the step, or ignore it.
            return self.env.step(actions)
        with self._call:
            self._group.before_step(self._observe)
            acting = [label for label in self.env.agents if label in actions]
            inputs = _merged(self._agent(label).acted(actions[label]) for label in acting)
            self._observed = None
            observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
            outputs = self._outcome(rewards, terminated, truncated, infos) | self._see(observations)
            is_over = all(terminated.get(each) or truncated.get(each) for each in self.env.agents)
            self._record_step(inputs, outputs, is_over, any(terminated.values()))
        return result


class TurnBased(_PettingZoo):
    """The adapter for an ``AECEnv``. Each turn is a step, even that in which an agent leaves.

    Observing may cost time or draw random numbers, so the recorder never does it. A step has the
    observation that its agent was last handed, and that of its last turn is its terminal one.
    """

    CALLS = ("reset", "step", "last", "observe")

    def __init__(self, env: Any, parts: Parts) -> None:
        super().__init__(env, parts)
        self._handed: dict[Any, Any] = {}

    def observe(self, agent: Any) -> Any:
        observation = self.env.observe(agent)
        self._handed[agent] = own_copy(observation)
        return observation

    def last(self, observe: bool = True) -> Any:
        result = self.env.last(observe)
        if observe:
            self._handed[self.env.agent_selection] = own_copy(result[0])
        return result

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        with self._call:
            self._group.before_reset()
            self._observed, self._handed = {}, {}
            result = self.env.reset(*args, **kwargs)
            self._group.reset(self._observe)
        return result

    def step(self, action: Any) -> Any:
        env = self.env
        if not getattr(env, "agents", None):  # It will refuse the step, or ignore it.
            return env.step(action)
        with self._call:
            self._group.before_step(self._observe)
            label, agent = env.agent_selection, self._agent(env.agent_selection)
            inputs = {_TURN: agent.name} | agent.observed(self._handed.get(label))
            inputs |= agent.acted(action)
            was_terminated, self._handed = env.terminations[label], {}
            result = env.step(action)
            outputs = self._outcome(env.rewards, env.terminations, env.truncations, env.infos)
            self._record_step(inputs, outputs, not env.agents, bool(was_terminated))
        return result
