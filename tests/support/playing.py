"""Plays real envs while noting what they look like, and a toy env with faults to order."""

import random

import gymnasium
import numpy as np
from gymnasium import wrappers

import recordkit

NAMES = ["CartPole-v1", "Pendulum-v1", "LunarLander-v3", "HalfCheetah-v5", "Ant-v5"]
SMALL = {"width": 200, "height": 160}


def wrapped(env):
    """An action, an observation and a frame-skip wrapper."""
    if isinstance(env.action_space, gymnasium.spaces.Box):
        env = wrappers.RescaleAction(env, np.float32(0), np.float32(1))
    else:
        env = wrappers.StickyAction(env, 0.3)
    return wrappers.FrameStackObservation(wrappers.MaxAndSkipObservation(env, 2), 2)


def make(name, wrap=wrapped, **arguments):
    size = SMALL | {"camera_name": "track"} if name in ("HalfCheetah-v5", "Ant-v5") else {}
    return wrap(gymnasium.make(name, **size, **arguments))


def without_sparks(env):
    """Its picture. A lander makes sparks only if it has a render mode, and they are in no pose."""
    if hasattr(env.unwrapped, "_clean_particles"):
        env.unwrapped._clean_particles(True)
    return env.render().copy()


def psnr(first, second):
    error = np.mean((first.astype(float) - second) ** 2)
    return np.inf if error == 0 else 10 * np.log10(255**2 / error)


def episodes_of(folder, tag="train"):
    return recordkit.open_recording(folder / "episodes" / tag)


def play(env, lengths, render=None, seed=3, options=None):
    """Only the first reset has a seed. Returns each episode's pictures, and closes the env."""
    env.action_space.seed(0)
    films = []
    for length in lengths:
        env.reset(seed=None if films else seed, options=options)
        films.append([render and np.array(render())])
        for _ in range(length):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            films[-1].append(render and np.array(render()))
            if terminated or truncated:
                break
    env.close()
    return films


def recorded(env, folder, lengths=(6, 8), **options):
    play(recordkit.record(env, folder, video=False, **options), lengths)
    return episodes_of(folder)


def assert_equal_pictures(drawn, live):
    drawn = list(drawn)
    assert len(drawn) == len(live)
    assert len({each.tobytes() for each in live}) > 1
    assert [np.array_equal(*pair) for pair in zip(drawn, live, strict=True)] == [True] * len(live)


def assert_close_pictures(drawn, live):
    """Closer to its own step than to the neighbours. RK4 draws its last trial, not its state."""
    drawn = list(drawn)
    assert len(drawn) == len(live)
    for step, frame in enumerate(drawn):
        neighbours = [live[at] for at in (step - 1, step + 1) if 0 <= at < len(live)]
        assert psnr(frame, live[step]) >= 25, step
        assert psnr(frame, live[step]) > max(psnr(frame, each) for each in neighbours), step


class Dot(gymnasium.Env):
    """A dot that walks on a line. From step ``shaky_from`` on, Python's own random pushes it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(-1000, 1000, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, shaky_from=None, colour=255, notes=None):
        self.render_mode, self.shaky_from, self.colour = render_mode, shaky_from, colour
        self.place, self.steps = 0.0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(10, 20) + (options or {}).get("shift", 0)
        self.steps = 0
        return np.array([self.place]), {}

    def step(self, action):
        self.place += 2 * action - 1 + self.np_random.uniform(0, 3)
        if self.shaky_from is not None and self.steps >= self.shaky_from:
            self.place += 1 + 500 * random.SystemRandom().random()
        self.steps += 1
        return np.array([self.place]), self.place, self.steps == 20, False, {}

    def render(self):
        if self.render_mode is None:
            return None
        picture = np.zeros((16, 128, 3), np.uint8)
        picture[:, int(self.place) % 128] = self.colour
        return picture


def make_dot():
    return Dot()


def get_dot(env):
    return {"place": env.place, "steps": env.steps}


def set_dot(env, state):
    env.place, env.steps = state["place"], state["steps"]


DOT_STATE = (get_dot, set_dot)
if "Dot-v0" not in gymnasium.registry:
    gymnasium.register("Dot-v0", entry_point=Dot)
