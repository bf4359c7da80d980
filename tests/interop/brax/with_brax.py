"""Runs the manual's recipe, and compares the run with the transitions that PPO learns from."""

import warnings
from collections import defaultdict

import jax
import numpy as np
from brax.training import acting
from brax.training.agents.ppo import train as ppo

from recordkit import RecordkitWarning, open_run
from tests.support.manual import recipe
from tests.support.truth import Truth

warnings.simplefilter("error", RecordkitWarning)
# The inverted pendulum terminates once its angle, the observation's second entry, is past this.
MAX_ANGLE = 0.2


def run_recipe(resets_per_eval):
    """Return each device's unrolls, and the trainer's metrics by step."""
    unrolls, metrics = defaultdict(list), {}
    generate_unroll, train = acting.generate_unroll, ppo.train

    def keep(device, transitions):
        unrolls[int(device)].append(jax.tree.map(np.array, transitions))

    def watched_unroll(*arguments, extra_fields=(), **options):
        state, transitions = generate_unroll(*arguments, extra_fields=extra_fields, **options)
        if extra_fields:  # Only training asks for any.
            jax.debug.callback(keep, jax.lax.axis_index("i"), transitions)
        return state, transitions

    def watched_train(*arguments, **options):
        more = {"progress_fn": metrics.__setitem__, "num_resets_per_eval": resets_per_eval}
        return train(*arguments, **options, **more)

    acting.generate_unroll, ppo.train = watched_unroll, watched_train
    exec(recipe("Brax's PPO", "py"), {})
    return unrolls, metrics


def joined(trees, axis):
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis), *trees)


def compare(devices, resets_per_eval):
    unrolls, metrics = run_recipe(resets_per_eval)
    assert len(unrolls) == devices and list(metrics) == [0, 640, 1280]
    run = open_run("runs/brax")
    steps = joined([joined(unrolls[device], 0) for device in range(devices)], 1)
    extras, truth, points = steps.extras["state_extras"], Truth(), []
    between_resets = 80 // (resets_per_eval or np.nan)
    for cell in np.ndindex(160, 8):
        step, env = cell
        done, truncated = not steps.discount[cell], bool(extras["truncation"][cell])
        values = {"observation": steps.observation[cell], "action": steps.action[cell]}
        values["next", "reward"] = steps.reward[cell]
        truth.step(env, values, done and not truncated, truncated)
        if done:
            points.append((8 * (step + 1), extras["episode_metrics"]["sum_reward"][cell]))
        elif (step + 1) % between_resets == 0:
            truth.numbers[env] += 1
    assert set(truth.ends.values()) == {"terminated", "truncated"}
    assert list(zip(*run.scalars("train/return"), strict=True)) == points
    assert ("train/cut/return" in run.names("scalars")) == bool(resets_per_eval)

    evaluated = run.recordings("eval")
    for episode in [*truth.assert_stored("runs/brax"), *evaluated]:
        after = episode["next", "observation"]
        assert episode.from_reset and episode.present(("next", "observation")).all()
        assert (after[:-1] == episode["observation"][1:]).all()
        assert (after[-1] != episode["observation"][0]).any()  # What Brax's reset puts there.
        assert (abs(after[-1, 1]) > MAX_ANGLE) == (episode.end == "terminated")

    logged_steps, returns = run.scalars("eval/return")
    assert logged_steps.tolist() == np.repeat(list(metrics), 4).tolist() and len(evaluated) == 12
    for step, reported in metrics.items():
        episodes = evaluated.where(f"step = {step}")
        assert returns[logged_steps == step].mean() == reported["eval/episode_reward"]
        assert episodes.values("return").mean() == reported["eval/episode_reward"]
        assert episodes.values("length").mean() == reported["eval/avg_episode_length"]
