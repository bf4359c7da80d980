"""Runs the manual's training inside one jit, and follows the advice of the error for a tracer."""

import re
import warnings
from collections import defaultdict
from functools import partial

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest

from recordkit import InputError, LoopRecorder, RecordkitWarning, open_run
from tests.support.manual import recipe
from tests.support.truth import Truth, recording

warnings.simplefilter("error", RecordkitWarning)


def training():
    io_callback, rollouts, page = jax.experimental.io_callback, defaultdict(dict), {}

    def watched_callback(record, result, *arguments):
        def watched(seed, count, rollout):
            folder = f"runs/seed_{seed}" if "recorders" in page else "runs/jit"
            rollouts[folder][int(count)] = jax.tree.map(np.array, rollout)
            return record(seed, count, rollout)

        return io_callback(watched, result, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.experimental, "io_callback", watched_callback)
        exec(recipe("A training inside one jit"), page)
    assert list(rollouts) == ["runs/jit", "runs/seed_0", "runs/seed_1", "runs/seed_2"]
    for folder, by_count in rollouts.items():
        assert list(by_count) == list(range(10))
        assert_stored(
            folder, jax.tree.map(lambda *parts: np.concatenate(parts), *by_count.values())
        )
    assert len({weights.tobytes() for weights in np.asarray(page["weights_by_seed"])}) == 3

    page["io_callback"] = lambda record, result, seed, count, rollout: count
    unrecorded = jax.jit(partial(page["train"], []))(0)
    assert unrecorded.any() and (unrecorded == page["weights"]).all()


def assert_stored(folder, rollout):
    truth, outputs, points, returns = Truth(), rollout["next"], [], np.zeros(8)
    for cell in np.ndindex(320, 8):
        step, env = cell
        values = {key: rollout[key][cell] for key in ("observation", "action")}
        values |= {("next", key): value[cell] for key, value in outputs.items()}
        flags = outputs["terminated"][cell], outputs["truncated"][cell]
        truth.step(env, values, *flags)
        returns[env] += outputs["reward"][cell]
        if any(flags):
            points.append((8 * (step + 1), returns[env]))
            returns[env] = 0
    assert all(episode.from_reset for episode in truth.assert_stored(folder))
    assert list(zip(*open_run(folder).scalars("train/return"), strict=True)) == points


def advice(method, recorder, **values):
    """The call that the error shows, when ``method`` is given these values inside a jit."""
    with pytest.raises(InputError, match=rf"{method}\(\) was called inside jax.jit") as error:
        jax.jit(lambda traced: getattr(recorder, method)(**traced))(values)
    [call] = re.findall(r"jax.experimental.io_callback\(.*?\)", str(error.value))
    return lambda: jax.jit(lambda traced: eval(call, {"jax": jax, "recorder": recorder}, traced))(
        values
    )


def tracers():
    def outputs(step):
        ended = jnp.full(2, step == 4)
        return {
            "observation": jnp.full(2, step),
            "reward": jnp.ones(2),
            "terminated": ended,
            "truncated": jnp.zeros(2, bool),
        }

    with LoopRecorder("steps", 2, "none") as single, LoopRecorder("rollouts", 2, "none") as whole:
        advice("reset", single, observation=jnp.full(2, 0), mask=jnp.ones(2, bool))()
        for step in (1, 2, 3, 4):  # The later ones meet a made step.
            advice("step", single, action=jnp.zeros(2), **outputs(step))()
            row = {"observation": jnp.full(2, step - 1), "next": outputs(step)}
            advice("add", whole, rollout=jax.tree.map(lambda value: value[None], row))()
            jax.effects_barrier()
    for folder in ("steps", "rollouts"):
        stored = [
            (episode["next", "observation"].tolist(), episode.end) for episode in recording(folder)
        ]
        assert stored == [([1, 2, 3, 4], "terminated")] * 2
        assert open_run(folder).scalars("train/return")[1].tolist() == [4, 4]
