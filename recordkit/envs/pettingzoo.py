"""Records PettingZoo's envs, parallel and turn-based. Each agent's values are under its name."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from recordkit._base.arrays import own_copy
from recordkit._base.dtypes import Key
from recordkit._base.values import is_instance
from recordkit.envs.feed import as_tensordict, with_flags
from recordkit.envs.leaves import Splitter, info_call, stored_entries
from recordkit.envs.options import Setup
from recordkit.envs.probe import Inspector, probe
from recordkit.envs.proxy import Adapter
from recordkit.envs.rendering import latest_picture, renderer
from recordkit.replay.workers import tracker_for
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.source import FLAG_KEYS, RESERVED, TERMINATED, TRUNCATED, Row, Source

# What a PettingZoo env gives for each of its agents, by the agent's id.
ByAgent = Mapping[Hashable, Any]
_TURN: Key = ("turn",)
_CONVERSIONS = "pettingzoo.utils.conversions"
_CONVERTERS = ("aec_to_parallel_wrapper", "parallel_to_aec_wrapper")


class _Agent:
    """One agent's name, and the splitters that give its values their keys."""

    def __init__(self, env: Any, agent: Hashable) -> None:
        is_taken = str(agent) in RESERVED | {*_TURN, ""}
        self.name = f"agent_{agent}" if is_taken else str(agent)
        self.observations = Splitter("observation", (), env.observation_space(agent))
        self.actions = Splitter("action", (), env.action_space(agent))

    def prefixed(self, values: Mapping[Key, object]) -> Row:
        return {(self.name, *key): value for key, value in values.items()}

    def observed(self, observation: object) -> Row:
        if observation is None:
            return {}
        return self.prefixed({key: value for key, value, _ in self.observations.split(observation)})

    def acted(self, action: object) -> Row:
        if action is None:
            return {}
        return self.prefixed({key: value for key, value, _ in self.actions.split(own_copy(action))})


class _PettingZoo(Adapter):
    """The base of PettingZoo's adapters.

    An episode lasts until no agent is left. An agent's keys are missing while it is away.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        traits = probe(Inspector(env))
        traits = replace(traits, name=getattr(env, "metadata", {}).get("name", traits.name))
        draw = renderer(env, lambda env, _: [latest_picture(env)])
        source = Source(
            fps=traits.fps,
            observation_keys=frozenset(FLAG_KEYS),
            render=None if traits.renderer == "none" else draw,
            prefers_render=setup.prefers_render,
            track=tracker_for(env, ()),
        )
        self._source = replace(with_flags(source, {}), reward_keys=(), action_keys=())
        self._agents: dict[Hashable, _Agent] = {}
        agents = [self._agent(agent_id) for agent_id in getattr(env, "possible_agents", ())]
        observations = _merged(agent.prefixed(agent.observations.spaces) for agent in agents)
        actions = _merged(agent.prefixed(agent.actions.spaces) for agent in agents)
        header = traits.description(env.unwrapped, observations, actions)
        names = {"agents": [agent.name for agent in agents]} if agents else {}
        self._source.description |= header | {"names": names}
        self._recorder, self._context = setup.make_recorder(), EnvContext.of(env.unwrapped)
        self._recorder.bind(self._source, self._context)
        setup.say_what_can_be_watched(self._source)

    def shown_class(self) -> type:
        """Show a converted env as a sibling of its class, which PettingZoo wraps like any other.

        PettingZoo would otherwise convert the env back by unwrapping it, and drop the recorder.
        """
        inner = vars(self.env).get("env")
        if is_instance(self.env, "pettingzoo.utils", "OrderEnforcingWrapper"):
            is_converted = is_instance(inner, _CONVERSIONS, "parallel_to_aec_wrapper")
        else:
            is_converted = any(is_instance(self.env, _CONVERSIONS, name) for name in _CONVERTERS)
        return _sibling_class(self.env.__class__) if is_converted else super().shown_class()

    def _agent(self, agent_id: Hashable) -> _Agent:
        """Return an agent. One that is met for the first time adds its keys to the source."""
        if agent_id not in self._agents:
            agent, source = _Agent(self.env, agent_id), self._source
            reward = ("next", agent.name, "reward")
            dtypes = {"reward": "float32"} | agent.observations.dtypes | agent.actions.dtypes
            source.description["dtypes"] |= {
                f"{agent.name}/{name}": dtype for name, dtype in dtypes.items()
            }
            object_keys = agent.observations.object_keys | agent.actions.object_keys
            source.object_keys |= {(agent.name, *key) for key in object_keys}
            source.scalar_keys |= {reward, *(("next", agent.name, *key) for key in FLAG_KEYS)}
            source.observation_keys |= agent.prefixed(agent.observations.spaces).keys()
            source.action_keys += ((agent.name, "action"),)
            source.reward_keys += (reward,)
            self._agents[agent_id] = agent
        return self._agents[agent_id]

    def _observe(self) -> Call:
        """What the agents see now, if that is known."""
        return Call(dict(self._recorder.observation or {}))

    def _outcome(
        self, rewards: ByAgent, terminations: ByAgent, truncations: ByAgent, infos: ByAgent
    ) -> Row:
        """Return each agent's reward, flags and stored entries of its info."""
        row: Row = {}
        for agent_id in rewards:
            agent = self._agent(agent_id)
            flags = bool(terminations.get(agent_id)), bool(truncations.get(agent_id))
            row |= agent.prefixed(dict(zip(FLAG_KEYS, (any(flags), *flags), strict=True)))
            row[agent.name, "reward"] = rewards[agent_id]
        for agent_id in infos.keys() & self._agents.keys():
            agent, info = self._agents[agent_id], infos[agent_id]
            if not (info and isinstance(info, Mapping)):
                continue
            wanted = stored_entries(info, self.setup.info_entries, ())
            taken = RESERVED | {key[0] for key in agent.observations.spaces}
            entries = info_call(info, Leaf(0), wanted, (), taken).row
            self._context.outputs_seen.update(entries)
            row |= agent.prefixed(entries)
        return row

    def _record_step(self, inputs: Row, outputs: Row, is_over: bool, is_terminated: bool) -> None:
        step = inputs | {("next", *key): value for key, value in outputs.items()}
        step |= {TERMINATED: is_over and is_terminated, TRUNCATED: is_over and not is_terminated}
        for_trigger = functools.partial(as_tensordict, step, self._source)
        self._recorder.step(Call(step), self._observe, None, for_trigger)


@functools.cache
def _sibling_class(env_class: type) -> type:
    """Return a class with the same name and bases, except the bases that PettingZoo unwraps."""
    names = [base.__name__ for base in env_class.__mro__]
    last = max(
        names.index(name) for name in (*_CONVERTERS, "OrderEnforcingWrapper") if name in names
    )
    return type(env_class.__name__, env_class.__mro__[last].__bases__, {"__module__": __name__})


def _merged(parts: Iterable[Row]) -> Row:
    return {key: value for part in parts for key, value in part.items()}


class Parallel(_PettingZoo):
    """The adapter for a ``ParallelEnv``, where all agents act in each step."""

    def _keep_observations(self, observations: ByAgent) -> Row:
        agents = self._agents.keys() | self.env.agents  # An env may add entries for no agent.
        agent_ids = [agent_id for agent_id in observations if agent_id in agents]
        observed = _merged(
            self._agent(agent_id).observed(observations[agent_id]) for agent_id in agent_ids
        )
        self._recorder.observation = own_copy(observed) if self._recorder.is_paused else observed
        return observed

    def reset(self, *args: object, **kwargs: object) -> Any:
        with self._calling():
            self._recorder.before_reset()
            result = self.env.reset(*args, **kwargs)
            self._keep_observations(result[0])
            self._recorder.reset(self._observe)
        return result

    def step(self, actions: ByAgent) -> Any:
        if not getattr(self.env, "agents", None):  # It will refuse the step, or ignore it.
            return self.env.step(actions)
        with self._calling():
            self._recorder.before_step(self._observe)
            acting = [agent_id for agent_id in self.env.agents if agent_id in actions]
            inputs = _merged(self._agent(agent_id).acted(actions[agent_id]) for agent_id in acting)
            observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
            outputs = self._outcome(
                rewards, terminated, truncated, infos
            ) | self._keep_observations(observations)
            is_over = all(
                terminated.get(agent_id) or truncated.get(agent_id) for agent_id in self.env.agents
            )
            self._record_step(inputs, outputs, is_over, any(terminated.values()))
        return result


class TurnBased(_PettingZoo):
    """The adapter for an ``AECEnv``. Each turn is a step, even that in which an agent leaves.

    Observing may cost time or draw random numbers, so the recorder never does it. A step stores the
    observation that its agent last asked for. That of an agent's last turn is its terminal one.
    """

    CALLS = ("reset", "step", "last", "observe")

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        # What each agent has been given by `observe` or `last` since the latest step.
        self._observations: dict[Hashable, object] = {}

    def observe(self, agent: Hashable) -> Any:
        observation = self.env.observe(agent)
        self._observations[agent] = own_copy(observation)
        return observation

    def last(self, observe: bool = True) -> Any:
        result = self.env.last(observe)
        if observe:
            self._observations[self.env.agent_selection] = own_copy(result[0])
        return result

    def reset(self, *args: object, **kwargs: object) -> Any:
        with self._calling():
            self._recorder.before_reset()
            self._observations = {}
            result = self.env.reset(*args, **kwargs)
            self._recorder.reset(self._observe)
        return result

    def step(self, action: object) -> Any:
        env = self.env
        if not getattr(env, "agents", None):  # It will refuse the step, or ignore it.
            return env.step(action)
        with self._calling():
            self._recorder.before_step(self._observe)
            agent_id, agent = env.agent_selection, self._agent(env.agent_selection)
            inputs = {_TURN: agent.name} | agent.observed(self._observations.get(agent_id))
            inputs |= agent.acted(action)
            was_terminated, self._observations = env.terminations[agent_id], {}
            result = env.step(action)
            outputs = self._outcome(env.rewards, env.terminations, env.truncations, env.infos)
            self._record_step(inputs, outputs, not env.agents, bool(was_terminated))
        return result
