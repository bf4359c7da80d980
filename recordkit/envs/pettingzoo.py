"""Records PettingZoo's envs, parallel and turn-based. Each agent's values are under its name."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from recordkit._base.arrays import own_copy
from recordkit._base.dtypes import Key
from recordkit._base.values import is_instance
from recordkit.envs.describe import description
from recordkit.envs.feed import as_tensordict, with_flags
from recordkit.envs.leaves import Splitter, info_call, is_number_for_each
from recordkit.envs.options import Setup
from recordkit.envs.probe import LocalInspector, probe
from recordkit.envs.proxy import Adapter
from recordkit.envs.rendering import latest_picture, renderer
from recordkit.replay.workers import tracker_for
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.source import FLAG_KEYS, RESERVED, TERMINATED, TRUNCATED, Row, Source

_TURN: Key = ("turn",)
_CONVERSIONS = "pettingzoo.utils.conversions"
_CONVERTERS = ("aec_to_parallel_wrapper", "parallel_to_aec_wrapper")


class _Agent:
    """One agent's keys."""

    def __init__(self, env: Any, agent: Any) -> None:
        is_taken = str(agent) in RESERVED | {*_TURN, ""}
        self.name = f"agent_{agent}" if is_taken else str(agent)
        self.observations = Splitter("observation", (), env.observation_space(agent))
        self.actions = Splitter("action", (), env.action_space(agent))

    def under(self, values: Mapping[Key, Any]) -> Row:
        return {(self.name, *key): value for key, value in values.items()}

    def observed(self, observation: Any) -> Row:
        if observation is None:
            return {}
        return self.under({key: value for key, value, _ in self.observations.split(observation)})

    def acted(self, action: Any) -> Row:
        if action is None:
            return {}
        return self.under({key: value for key, value, _ in self.actions.split(own_copy(action))})


class _PettingZoo(Adapter):
    """The base of PettingZoo's adapters.

    An episode lasts until no agent is left. An agent's keys are missing while it is away.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        traits = probe(LocalInspector(env))
        self._traits = replace(traits, name=getattr(env, "metadata", {}).get("name", traits.name))
        draw = renderer(env, lambda env, _: [latest_picture(env)])
        source = Source(
            fps=traits.fps,
            observation_keys=frozenset(FLAG_KEYS),
            render=None if traits.renderer == "none" else draw,
            prefers_render=setup.prefers_render,
            track=tracker_for(env, ()),
        )
        self._source = replace(with_flags(source, {}), reward_keys=(), action_keys=())
        self._agents: dict[Any, _Agent] = {}
        self._describe([self._agent(each) for each in getattr(env, "possible_agents", ())])
        self._recorder, self._context = setup.make_recorder(), EnvContext.of(env.unwrapped)
        self._recorder.bind(self._source, self._context)
        setup.say_what_can_be_watched(self._source)

    def shown_class(self) -> type:
        """PettingZoo converts a converted env by unwrapping it, which would drop the recorder.

        So such an env is shown as a class beside its own, which PettingZoo wraps like any other.
        """
        inner = vars(self.env).get("env")
        if is_instance(self.env, "pettingzoo.utils", "OrderEnforcingWrapper"):
            is_converted = is_instance(inner, _CONVERSIONS, "parallel_to_aec_wrapper")
        else:
            is_converted = any(is_instance(self.env, _CONVERSIONS, name) for name in _CONVERTERS)
        return _beside(self.env.__class__) if is_converted else super().shown_class()

    def _describe(self, agents: list[_Agent]) -> None:
        observations = {k: v for a in agents for k, v in a.under(a.observations.spaces).items()}
        actions = {k: v for a in agents for k, v in a.under(a.actions.spaces).items()}
        header = description(self.env, self._traits, observations, actions)
        names = {"agents": [agent.name for agent in agents]} if agents else {}
        self._source.description = self._source.description | header | {"names": names}

    def _agent(self, label: Any) -> _Agent:
        """An agent that is met for the first time adds its keys to the source."""
        if label not in self._agents:
            agent, source = _Agent(self.env, label), self._source
            reward, splitters = ("next", agent.name, "reward"), (agent.observations, agent.actions)
            dtypes = {"reward": "float32"} | agent.observations.dtypes | agent.actions.dtypes
            source.description["dtypes"] |= {f"{agent.name}/{k}": it for k, it in dtypes.items()}
            source.object_keys |= {(agent.name, *key) for it in splitters for key in it.object_keys}
            source.scalar_keys |= {reward, *(("next", agent.name, *key) for key in FLAG_KEYS)}
            source.observation_keys |= agent.under(agent.observations.spaces).keys()
            source.action_keys += ((agent.name, "action"),)
            source.reward_keys += (reward,)
            self._agents[label] = agent
        return self._agents[label]

    def _observe(self) -> Call:
        """What the agents see now, if that is known."""
        return Call(dict(self._recorder.observation or {}))

    def _outcome(self, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> Row:
        found: Row = {}
        for label in rewards:
            agent = self._agent(label)
            flags = bool(terminations.get(label)), bool(truncations.get(label))
            found |= agent.under(dict(zip(FLAG_KEYS, (any(flags), *flags), strict=True)))
            found[agent.name, "reward"] = rewards[label]
        for label in infos.keys() & self._agents.keys():
            agent, info = self._agents[label], infos[label]
            if not (info and isinstance(info, Mapping)):
                continue
            named = self.setup.info_entries
            wanted = [
                entry
                for entry in self.setup.info_entries_in(info)
                if entry in named or is_number_for_each(info[entry[0]], ())
            ]
            taken = RESERVED | {key[0] for key in agent.observations.spaces}
            entries = info_call(info, Leaf(0), wanted, (), taken).row
            self._context.outputs_seen.update(entries)
            found |= agent.under(entries)
        return found

    def _record_step(self, inputs: Row, outputs: Row, is_over: bool, is_terminated: bool) -> None:
        step = inputs | {("next", *key): value for key, value in outputs.items()}
        step |= {TERMINATED: is_over and is_terminated, TRUNCATED: is_over and not is_terminated}
        for_trigger = functools.partial(as_tensordict, step, self._source)
        self._recorder.step(Call(step), self._observe, None, for_trigger)


@functools.cache
def _beside(kind: type) -> type:
    """A class of the same name and bases, but for those that PettingZoo unwraps."""
    names = [base.__name__ for base in kind.__mro__]
    last = max(
        names.index(name) for name in (*_CONVERTERS, "OrderEnforcingWrapper") if name in names
    )
    return type(kind.__name__, kind.__mro__[last].__bases__, {"__module__": __name__})


def _merged(parts: Iterable[Row]) -> Row:
    return {key: value for part in parts for key, value in part.items()}


class Parallel(_PettingZoo):
    """The adapter for a ``ParallelEnv``, where all agents act in each step."""

    def _see(self, observations: Mapping[Any, Any]) -> Row:
        known = self._agents.keys() | self.env.agents  # An env may add entries for no agent.
        labels = [label for label in observations if label in known]
        observed = _merged(self._agent(label).observed(observations[label]) for label in labels)
        self._recorder.observation = own_copy(observed) if self._recorder.is_paused else observed
        return observed

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        with self._calling():
            self._recorder.before_reset()
            result = self.env.reset(*args, **kwargs)
            self._see(result[0])
            self._recorder.reset(self._observe)
        return result

    def step(self, actions: Mapping[Any, Any]) -> Any:
        if not getattr(self.env, "agents", None):  # It will refuse the step, or ignore it.
            return self.env.step(actions)
        with self._calling():
            self._recorder.before_step(self._observe)
            acting = [label for label in self.env.agents if label in actions]
            inputs = _merged(self._agent(label).acted(actions[label]) for label in acting)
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

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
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
        with self._calling():
            self._recorder.before_reset()
            self._handed = {}
            result = self.env.reset(*args, **kwargs)
            self._recorder.reset(self._observe)
        return result

    def step(self, action: Any) -> Any:
        env = self.env
        if not getattr(env, "agents", None):  # It will refuse the step, or ignore it.
            return env.step(action)
        with self._calling():
            self._recorder.before_step(self._observe)
            label, agent = env.agent_selection, self._agent(env.agent_selection)
            inputs = {_TURN: agent.name} | agent.observed(self._handed.get(label))
            inputs |= agent.acted(action)
            was_terminated, self._handed = env.terminations[label], {}
            result = env.step(action)
            outputs = self._outcome(env.rewards, env.terminations, env.truncations, env.infos)
            self._record_step(inputs, outputs, not env.agents, bool(was_terminated))
        return result
