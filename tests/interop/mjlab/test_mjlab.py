"""The real mjlab and rsl_rl, on a CPU."""

import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import mjlab.tasks  # noqa: F401 - it registers the tasks
import numpy as np
import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recordkit import InputError, RecordkitWarning, open_run, record
from tests.support.truth import recording

CARTPOLE, GO1 = "Mjlab-Cartpole-Balance", "Mjlab-Velocity-Flat-Unitree-Go1"
pytestmark = pytest.mark.timeout(900)  # Warp compiles each task's kernels once.


def make(task=CARTPOLE, count=4, seconds=0.5, render_mode=None, change=lambda cfg: None):
    cfg = load_env_cfg(task)
    cfg.scene.num_envs, cfg.episode_length_s, cfg.seed = count, seconds, 0
    change(cfg)
    return ManagerBasedRlEnv(cfg, "cpu", render_mode)


def learn(env, folder, iterations=2):
    agent = asdict(load_rl_cfg(CARTPOLE)) | {"logger": "tensorboard", "upload_model": False}
    runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(env), agent, str(folder), "cpu")
    runner.learn(iterations, init_at_random_ep_len=True)
    env.close()
    return runner


def test_our_steps_and_returns_are_rsl_rls_and_its_training_is_unchanged(tmp_path):
    bare = learn(make(), tmp_path / "bare")
    runner = learn(record(make(), tmp_path / "run", video=False), tmp_path / "logs")
    weights = (it.alg.get_policy().state_dict().values() for it in (bare, runner))
    assert all(map(torch.equal, *weights))
    episodes, theirs = recording(tmp_path / "run"), runner.logger
    assert sum(it.length for it in episodes) == theirs.tot_timesteps
    ended = [it for it in episodes if it.end != "cut"]
    assert sorted(it.length for it in ended) == sorted(theirs.lenbuffer)
    assert sorted(it.total_reward for it in ended) == pytest.approx(sorted(theirs.rewbuffer))
    # Only the first episodes, which rsl_rl gave an age, are shorter than the time limit.
    assert [it.from_reset for it in ended] == [it.length == 10 for it in ended]
    assert episodes.worst().length == 10 > min(theirs.lenbuffer)
    assert set(open_run(tmp_path / "run").scalars("train/length")[1]) == {10}


def test_go1_has_its_terms_causes_and_names(tmp_path):
    base = make(GO1, count=3, seconds=0.2)
    env = record(base, tmp_path, video=False, info_keys=["log"])
    robot, rewards, sums = base.scene["robot"], base.reward_manager, []
    with pytest.warns(RecordkitWarning, match="whole batch"):
        env.reset()
        for step in range(10):
            if step == 4:
                upside_down = torch.tensor([[0, 0, 0.5, 0, 1.0, 0, 0]])
                robot.write_root_link_pose_to_sim(upside_down, env_ids=torch.tensor([1]))
                sums = {name: float(it[0]) for name, it in rewards._episode_sums.items()}
                knee = robot.data.joint_vel[0, robot.joint_names.index("RL_calf_joint")].item()
            env.step(torch.full((3, 12), 0.1))
        env.close()
    episodes, run = recording(tmp_path), open_run(tmp_path)
    assert [(it.env, it.length) for it in episodes.where("last(next/fell_over)")] == [(1, 5)]
    assert {it.env for it in episodes.where("last(next/time_out)")} == {0, 2}
    first = episodes.filter(env=0)[0]
    terms = {name: first["next", f"reward_{name}"] for name in rewards.active_terms}
    np.testing.assert_allclose(sum(terms.values()), first["next", "reward"][:, 0], atol=1e-6)
    assert {name: it[:4].sum() for name, it in terms.items()} == pytest.approx(sums, abs=1e-6)
    names = first.provenance["names"]
    assert first["critic"][4, names["critic"].index("joint_vel.RL_calf_joint")] == knee != 0
    assert names["action"] == list(robot.joint_names) and "actions.FR_hip_joint" in names["actor"]
    assert len(episodes.where("max(critic[joint_vel.RL_calf_joint]) < 1000")) == len(episodes)
    assert not [key for key in first.schema if "log" in key]
    curves = set(run.names("scalars"))
    assert {f"train/reward/reward_{name}" for name in terms} < curves
    assert sorted(run.scalars("train/termination/fell_over")[1]) == [0, 0, 1]


def test_terms_that_are_not_scaled_by_time_and_resets_by_hand(tmp_path):
    def change(cfg):
        cfg.scale_rewards_by_dt = cfg.auto_reset = False

    env = record(make(seconds=0.2, change=change), tmp_path, video=False)
    env.reset()
    for step in range(8):
        observation, _, terminated, truncated, _ = env.step(torch.ones(4, 1))
        if step == 3:
            terminal = observation["actor"][2].clone()
        if len(ids := (terminated | truncated).nonzero()[:, 0]):
            env.reset(env_ids=ids)
    env.close()
    episodes = recording(tmp_path)
    assert [(it.length, it.end) for it in episodes] == [(4, "truncated")] * 8
    first = episodes.filter(env=2)[0]
    assert first["next", "actor"][-1].tolist() == terminal.tolist()
    assert first["next", "reward_smooth_reward"].tolist() == first["next", "reward"][:, 0].tolist()


def test_the_clip_is_of_the_env_that_the_viewer_shows(tmp_path):
    def change(cfg):
        cfg.viewer.env_idx, cfg.viewer.width, cfg.viewer.height = 2, 64, 48

    env = record(make(seconds=0.2, render_mode="rgb_array", change=change), tmp_path)
    env.reset()
    for _ in range(4):
        env.step(torch.ones(4, 1))
    env.close()
    filmed = [it.env for it in recording(tmp_path) if any(not c.is_drawn for c in it.cameras())]
    assert filmed == [2]


def test_rsl_rls_wrapper_is_refused_with_advice(tmp_path):
    with pytest.raises(InputError, match="env that it wraps"):
        record(RslRlVecEnvWrapper(make()), tmp_path)


def train(folder, *options, command=None, **variables):
    """Runs mjlab's own command in ``folder``."""
    command = command or [Path(sys.executable).with_name("train")]
    options += ("--agent.logger", "tensorboard", "--gpu-ids", "None")
    variables = os.environ | {"RECORDKIT_DIR": "runs", "WANDB_MODE": "disabled"} | variables
    words = [*command, CARTPOLE, "--env.episode-length-s", "0.5", *options]
    return subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)


def test_mjlabs_own_command_records_and_a_resumed_training_counts_on(tmp_path):
    options = ("--env.scene.num-envs", "40", "--agent.max-iterations", "2")
    result = train(tmp_path, *options)
    assert result.returncode == 0 and "RecordkitWarning" not in result.stderr, result.stderr
    [logs] = tmp_path.glob("logs/rsl_rl/*/*")
    run = open_run(tmp_path.joinpath("runs", *logs.parts[-2:]))
    episodes, steps = run.recordings("train"), 2 * run.hparams["num_steps_per_env"]
    assert {it.env for it in episodes} == set(range(32))
    assert sum(it.length for it in episodes) == 32 * steps and run.status == "finished"
    theirs = EventAccumulator(str(logs)).Reload().Scalars("Train/mean_reward")[-1].value
    latest = [it.total_reward for it in episodes if it.end != "cut"][-80:]
    assert np.mean(latest) == pytest.approx(theirs, rel=0.05)  # Theirs is of 100, from all 40.
    assert 40 * (steps - 10) < run.scalars("train/return")[0][-1] <= 40 * steps

    assert train(tmp_path, *options, "--agent.resume", "True").returncode == 0
    resumed = open_run(max(tmp_path.glob("runs/*/*")))
    assert resumed.path != run.path
    assert resumed.recordings("train")[0].global_step == 40 * steps // 2  # rsl_rl repeats one.


PLANTED = """
import torch, mjlab.tasks
from mjlab.managers import ObservationTermCfg
from mjlab.scripts.train import main
from mjlab.tasks import registry

def lidar(env):
    ranges = torch.ones(env.num_envs, 3)
    ranges[45, 1] = torch.nan if env.common_step_counter == 110 else 1
    return ranges

cfg = registry._REGISTRY["Mjlab-Cartpole-Balance"].env_cfg
cfg.observations["critic"].terms["lidar"] = ObservationTermCfg(func=lidar)
main()
"""


def test_a_nan_that_crashes_the_trainer_is_told_with_its_env_step_and_term(tmp_path):
    result = train(tmp_path, "--env.scene.num-envs", "64", command=[sys.executable, "-c", PLANTED])
    assert result.returncode == 1 and "contains NaN values" in result.stderr
    assert "Sub-env 45 had a non-finite value in" in result.stderr
    assert "critic[lidar.1]" in result.stderr and "step 109 of the env" in result.stderr
    run = open_run(next(tmp_path.glob("runs/*/*")))
    saved = run.recordings("train-flight")
    assert {it.env for it in saved} == {45} and sum(it.stored_steps for it in saved) == 100
    assert run.status == "failed"


def test_without_the_variable_the_plugin_imports_and_changes_nothing():
    script = (
        "import sys, mjlab\n"
        "print(sorted(name for name in sys.modules if name.startswith(('recordkit', 'rsl_rl'))))"
    )
    variables = {name: it for name, it in os.environ.items() if name != "RECORDKIT_DIR"}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert "['recordkit', 'recordkit.envs', 'recordkit.envs.mjlab_plugin']" in output
