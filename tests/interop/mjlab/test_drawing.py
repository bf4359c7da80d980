"""The real mjlab's episodes are drawn from the stored model, as its own renderer drew them."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from mjlab.envs.mdp import dr
from mjlab.managers import EventTermCfg, TerminationTermCfg

from recordkit import ReplayError, record
from tests.interop.mjlab.test_mjlab import GO1, make
from tests.support.truth import recording
from tests.support.worlds import differing_pixels

pytestmark = pytest.mark.timeout(900)
SHOWN = 1
# The development env has another MuJoCo, and no mjlab.
PLAIN_PYTHON = Path(__file__).parents[3] / ".venv/bin/python"
DRAW = """
import sys, mujoco, numpy, recordkit
episode = recordkit.open_recording(sys.argv[1]).where("env == 1 and number == 1")[0]
numpy.savez(sys.argv[2], frames=list(episode.frames()), version=mujoco.mj_version())
"""


def test_go1_with_its_random_colours_and_its_terminal_pose(tmp_path):
    import mujoco

    before_resets, after_steps = [], []

    def picture(env):
        env.render()  # The floor is centred on the camera of the picture before.
        return env.render()

    def film(env):
        before_resets.append(picture(env))
        return torch.zeros(env.num_envs, dtype=bool)

    def change(cfg):
        viewer = cfg.viewer
        viewer.env_idx, viewer.width, viewer.height, viewer.max_extra_envs = SHOWN, 160, 120, 0
        cfg.events["colour"] = EventTermCfg(dr.geom_rgba, {"ranges": (0.3, 1.0)}, mode="reset")
        del cfg.events["base_com"]  # It moves the live camera by a centimetre.
        cfg.terminations["film"] = TerminationTermCfg(film)

    base = make(GO1, count=3, seconds=0.08, render_mode="rgb_array", change=change)
    base.update_visualizers = lambda visualizer: None  # Its arrows are no part of the model.
    env = record(base, tmp_path / "run", video=False)
    env.reset()
    for _ in range(8):
        env.step(torch.rand(3, 12) * 4 - 2)
        after_steps.append(picture(base))
    env.close()
    live = [after_steps[3], *before_resets[4:]]
    assert differing_pixels(live[-1], after_steps[-1]) > 1000
    episodes = recording(tmp_path / "run")
    episode = episodes.where(f"env == {SHOWN} and number == 1")[0]
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.model")) < 5e6

    command = [PLAIN_PYTHON, "-c", DRAW, episodes.path, tmp_path / "drawn.npz"]
    subprocess.run(command, check=True, env=os.environ | {"MUJOCO_GL": "osmesa"})
    drawn = np.load(tmp_path / "drawn.npz")
    assert max(differing_pixels(*pair) for pair in zip(episode.frames(), live, strict=True)) <= 20
    assert drawn["version"] != mujoco.mj_version()
    assert max(differing_pixels(*pair) for pair in zip(drawn["frames"], live, strict=True)) <= 20


def get_state(env):
    return {"qpos": env.sim.data.qpos[:], "qvel": env.sim.data.qvel[:]}


def set_state(env, state):
    env.sim.data.qpos[:], env.sim.data.qvel[:] = state["qpos"], state["qvel"]
    env.sim.forward()


def played(folder, **options):
    env = record(make(seconds=0.3), folder, video=False, **options)
    env.reset()
    places = []
    for _ in range(5):
        env.step(torch.ones(4, 1))
        places.append(env.sim.data.qpos[2].clone())
    env.close()
    return recording(folder).filter(env=2)[0], places


def test_the_advice_to_restore_with_a_state_is_good(tmp_path):
    with pytest.raises(ReplayError, match=r"record with state=\(get, set\)"):
        played(tmp_path / "plain")[0].restore(make(count=1), 3)
    episode, places = played(tmp_path / "advised", state=(get_state, set_state))
    episode.restore(other := make(count=1), 3, state=(get_state, set_state))
    assert torch.equal(other.sim.data.qpos[0], places[2])
    other.step(torch.ones(1, 1))
    assert torch.allclose(other.sim.data.qpos[0], places[3], atol=1e-4)

    def make_env():
        return make(count=1, render_mode="rgb_array")

    frames = list(episode.frames(make_env=make_env, state=(get_state, set_state)))
    assert len(frames) == 6 and differing_pixels(frames[0], frames[-1]) > 100
