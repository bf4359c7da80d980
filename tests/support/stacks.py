"""One scripted env on every stack, which gives exactly the values that a test asks for.

The batches are written out here, since the libraries' own cast each value to its space.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import dm_env
import gymnasium
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import VecEnv
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, step_mdp

from recordkit import LoopRecorder, annotate, record
from tests.support.truth import recording

LENGTH = 4
LANES = 2


def vector_of(tick):
    return np.array([tick % 200, 1], np.float32)


@dataclass
class Script:
    """Each value as a function of the tick, which counts the env's resets and steps from 0.

    With ``user_spoils``, the loop writes over every array as soon as the call has returned. With
    ``env_spoils``, the env writes over the action that it is given.
    """

    observation: Callable = vector_of
    action: Callable = vector_of
    reward: Callable = float
    bonus: Callable = vector_of
    annotation: Callable | None = None
    # Gives terminated and truncated, from the tick and whether the episode ends there.
    flags: Callable = lambda tick, is_last: (is_last, False)
    space: spaces.Space = field(default_factory=lambda: spaces.Box(0, 255, (2,)))
    user_spoils: bool = False
    env_spoils: bool = False


def tick_of(step):
    """The tick of the result of a step, where the steps of all episodes are counted from 0."""
    return step + step // LENGTH + 1


def mapped(function, value):
    if isinstance(value, dict):
        return {name: mapped(function, inner) for name, inner in value.items()}
    return None if value is None else function(value)


def spoil(value):
    if isinstance(value, dict | TensorDict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            spoil(inner)
    elif isinstance(value, np.ndarray | torch.Tensor):
        value[...] = 77


class Actor:
    """Plays a script. ``convert`` gives each value the stack's own type and batch."""

    def __init__(self, script, convert):
        self.script, self.convert, self.tick = script, convert, -1

    @property
    def is_last(self):
        return self.tick % (LENGTH + 1) == LENGTH

    def give(self, name, ahead=0):
        return mapped(self.convert, getattr(self.script, name)(self.tick + ahead))

    def reset(self):
        self.tick += 1
        return self.give("observation")

    def step(self, action=None):
        if self.script.env_spoils:
            spoil(action)
        self.tick += 1
        flags = (mapped(self.convert, flag) for flag in self.script.flags(self.tick, self.is_last))
        return self.give("observation"), self.give("reward"), *flags, {"bonus": self.give("bonus")}


class Stack:
    """A recorded env and its user's loop. ``env`` has the controls."""

    lanes = 1
    # The names of the script's values that the stack has no place for.
    lacks = ()

    def __init__(self, folder, script=None, **options):
        self.folder, self.script = folder, script or Script()
        self.actor = Actor(self.script, self.convert)
        self.env = self.recorded(folder, options)

    def convert(self, value):
        return value if self.lanes == 1 else np.stack([value] * self.lanes)

    def recorded(self, folder, options):
        return record(self.make(), folder, **options)

    def reset(self):
        return self.env.reset()

    def step(self, action):
        return self.env.step(action)

    def used(self, value):
        if self.script.user_spoils:
            spoil(value)

    def run(self, steps):
        for _ in range(steps):
            if self.actor.tick < 0 or self.actor.is_last:
                self.used(self.reset())
            if self.script.annotation:
                annotate(self.env, value=(value := self.actor.give("annotation", 1)))
                self.used(value)
            action = self.actor.give("action", 1)
            self.used([self.step(action), action])
        return self

    def close(self):
        self.env.close()
        return self

    def key(self, name):
        return tuple(name.split("/"))

    def episodes(self, lane=0):
        return recording(self.folder).filter(env=lane).sort("number")

    def stored(self, name, lane=0):
        """A key's value at each step of all episodes, in the dtype and shape that it came in."""
        key, values = self.key(name), []
        for episode in self.episodes(lane):
            present = episode.present(key) if key in episode else [False] * episode.length
            steps = range(episode.length)
            values += [episode.read(key, step) if present[step] else None for step in steps]
        return values


class _GymEnv(gymnasium.Env):
    action_space = spaces.Box(0, 255, (2,))

    def __init__(self, actor):
        self.actor, self.observation_space = actor, actor.script.space

    def reset(self, *, seed=None, options=None):
        return self.actor.reset(), {}

    def step(self, action):
        return self.actor.step(action)


class Gymnasium(Stack):
    def make(self):
        return _GymEnv(self.actor)


def _of_lane(value, lane):
    return mapped(lambda batch: batch[lane], value)


class _VectorEnv(gymnasium.vector.VectorEnv):
    num_envs = LANES

    def __init__(self, actor, mode):
        self.actor, self.metadata = actor, {"autoreset_mode": mode}
        self.single_observation_space = actor.script.space
        self.single_action_space = _GymEnv.action_space
        self.observation_space = batch_space(self.single_observation_space, LANES)
        self.action_space = batch_space(self.single_action_space, LANES)

    def reset(self, *, seed=None, options=None):
        return self.actor.reset(), {}

    def step(self, action):
        if self.actor.is_last:
            return self.actor.reset(), np.zeros(LANES), *np.zeros((2, LANES), bool), {}
        observation, *outcome, info = self.actor.step(action)
        if self.actor.is_last and self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            finals = np.full(LANES, None)
            for lane in range(LANES):
                finals[lane] = _of_lane(observation, lane)
            observation, info = self.actor.reset(), {"final_obs": finals, "final_info": info}
        return observation, *outcome, info


class NextStepVector(Stack):
    lanes = LANES

    def make(self):
        return _VectorEnv(self.actor, AutoresetMode.NEXT_STEP)

    def reset(self):
        return self.env.reset() if self.actor.tick < 0 else self.env.step(self.actor.give("action"))


class SameStepVector(Stack):
    lanes = LANES

    def make(self):
        return _VectorEnv(self.actor, AutoresetMode.SAME_STEP)


class Loop(Stack):
    def recorded(self, folder, options):
        return LoopRecorder(folder, observation_space=self.script.space, **options)

    def reset(self):
        self.env.reset(observation := self.actor.reset())
        return observation

    def step(self, action):
        *outcome, info = result = self.actor.step()
        self.env.step(action, *outcome, info=info)
        return result


class SameStepLoop(Loop):
    lanes = LANES

    def recorded(self, folder, options):
        return LoopRecorder(folder, LANES, "same_step", **options)

    def step(self, action):
        observation, *outcome, info = self.actor.step()
        final = None
        if self.actor.is_last:
            observation, final = self.actor.reset(), observation
        self.env.step(action, observation, *outcome, final, info=info)
        return observation, outcome, final, info


class TensorLoop(SameStepLoop):
    def convert(self, value):
        return torch.from_numpy(super().convert(value))


class _VecEnv(VecEnv):
    def __init__(self, actor):
        self.actor = actor
        super().__init__(LANES, actor.script.space, _GymEnv.action_space)

    def reset(self):
        return self.actor.reset()

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observation, reward, terminated, _, info = self.actor.step(self.actions)
        infos = [_of_lane(info, lane) for lane in range(LANES)]
        if self.actor.is_last:
            for lane in range(LANES):
                infos[lane]["terminal_observation"] = _of_lane(observation, lane)
            observation = self.actor.reset()
        return observation, reward, terminated, infos

    def get_attr(self, *args, **kwargs):
        return [None] * LANES

    close = set_attr = env_method = env_is_wrapped = get_attr


class StableBaselines3(Stack):
    lanes = LANES

    def make(self):
        return _VecEnv(self.actor)


class _ParallelEnv(pettingzoo.ParallelEnv):
    metadata = {"name": "scripted"}  # noqa: RUF012
    possible_agents = ("solo",)

    def __init__(self, actor):
        self.actor = actor
        self.render_mode = "rgb_array" if len(actor.script.space.shape or ()) == 3 else None

    def observation_space(self, agent):
        return self.actor.script.space

    def action_space(self, agent):
        return _GymEnv.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["solo"]
        return {"solo": self.actor.reset()}, {"solo": {}}

    def step(self, actions):
        result = self.actor.step(actions["solo"])
        self.agents = [] if self.actor.is_last else ["solo"]
        return tuple({"solo": value} for value in result)

    def render(self):
        return self.actor.give("observation")


class PettingZoo(Stack):
    def make(self):
        return _ParallelEnv(self.actor)

    def step(self, action):
        return self.env.step({"solo": action})

    def key(self, name):
        *under, last = name.split("/")
        return (last,) if last == "value" else (*under, "solo", last)


class _DmEnv(dm_env.Environment):
    def __init__(self, actor):
        self.actor = actor

    def observation_spec(self):
        def spec(space):
            return dm_env.specs.Array(space.shape, space.dtype)

        space = self.actor.script.space
        return mapped(spec, dict(space) if isinstance(space, spaces.Dict) else space)

    def action_spec(self):
        return dm_env.specs.Array((2,), np.float32)

    def reset(self):
        return dm_env.restart(self.actor.reset())

    def step(self, action):
        observation, reward, *_ = self.actor.step(action)
        kind = dm_env.termination if self.actor.is_last else dm_env.transition
        return kind(reward, observation)


class DmEnv(Stack):
    lacks = ("bonus", "flags")

    def make(self):
        return _DmEnv(self.actor)


class _TorchRLEnv(EnvBase):
    def __init__(self, actor):
        super().__init__(batch_size=[LANES])
        self.actor, space = actor, actor.script.space
        specs = {
            name: Unbounded((LANES, *leaf.shape), dtype=getattr(torch, leaf.dtype.name))
            for name, leaf in self._named(space).items()
        }
        self.observation_spec = Composite(specs, shape=[LANES])
        self.action_spec, self.reward_spec = Unbounded((LANES, 2)), Unbounded((LANES, 1))
        self.done_spec = Categorical(2, (LANES, 1), dtype=torch.bool)

    def _named(self, value):
        return dict(value) if isinstance(value, dict | spaces.Dict) else {"observation": value}

    def _reset(self, tensordict=None, **kwargs):
        return TensorDict(self._named(self.actor.reset()), [LANES])

    def _step(self, tensordict):
        observation, reward, done, _, info = self.actor.step(tensordict["action"])
        outcome = {"reward": reward[:, None], "done": done[:, None]}
        return TensorDict(self._named(observation) | outcome | info, [LANES])

    def _set_seed(self, seed):
        pass


class TorchRL(Stack):
    lanes = LANES
    lacks = ("flags",)

    def convert(self, value):
        return torch.from_numpy(super().convert(value))

    def make(self):
        return _TorchRLEnv(self.actor)

    def reset(self):
        state = self.env.reset()
        self.state = state.clone()
        return state

    def step(self, action):
        step = self.env.step(self.state.set("action", action))
        self.state = step_mdp(step, keep_other=False).exclude("bonus").clone()
        return step


# Their last step gives a final observation beside the next episode's first.
SAME_STEP = [SameStepVector, SameStepLoop, TensorLoop, StableBaselines3]
STACKS = [
    *(Gymnasium, NextStepVector, SameStepVector, Loop, SameStepLoop, TensorLoop),
    *(StableBaselines3, PettingZoo, DmEnv, TorchRL),
]
