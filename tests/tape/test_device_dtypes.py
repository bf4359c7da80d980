"""Unsigned tensors and CUDA graphs, on an imitation of CUDA. ``test_cuda.py`` has the real one."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from recordkit import LoopRecorder, RecordkitWarning, open_run, record
from tests.support.devices import imitated_device
from tests.support.simulators import IsaacLab2, make
from tests.support.stacks import LENGTH, Script, TensorLoop, TorchRL, tick_of
from tests.support.truth import recording, rows
from tests.support.warned import our_count

UNSIGNED = ["uint16", "uint32", "uint64"]


@pytest.fixture
def older_device(monkeypatch):
    """An imitated device whose ``_foreach_copy_`` lacks the wide unsigned types, as CUDA's did."""
    copy, dtypes = torch._foreach_copy_, set()

    def older_copy(targets, values, *args, **kwargs):
        dtypes.update(str(value.dtype).removeprefix("torch.") for value in (*targets, *values))
        if not dtypes.isdisjoint(UNSIGNED):
            raise NotImplementedError(f'"foreach_tensor_copy" not implemented for {dtypes}')
        return copy(targets, values, *args, **kwargs)

    monkeypatch.setattr(torch, "_foreach_copy_", older_copy)
    with imitated_device():
        yield
    assert dtypes


def extremes(dtype):
    """A function of the tick, whose values no signed type of that width holds."""
    return lambda tick: np.array([tick, np.iinfo(dtype).max - tick], dtype)


@pytest.mark.parametrize("dtype", UNSIGNED)
@pytest.mark.parametrize("stack", [TensorLoop, TorchRL])
def test_unsigned_tensors_are_copied(tmp_path, older_device, stack, dtype):
    give, steps = extremes(dtype), 10 * LENGTH
    script = Script(give, give, float, give, give, space=spaces.Box(0, 9, (2,), dtype))
    played = stack(tmp_path, script, video=False, info_keys=["bonus"]).run(steps).close()
    for key in ("observation", "next/observation", "action", "next/bonus", "value"):
        stored, lag = np.stack(played.stored(key)), key == "observation"
        assert stored.dtype == dtype
        assert stored.tolist() == [give(tick_of(step) - lag).tolist() for step in range(steps)]


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_a_simulators_unsigned_tensors_are_copied(tmp_path, older_device, dtype):
    top = np.iinfo(dtype).max

    class Unsigned(IsaacLab2):
        def observe(self):
            state = super().observe()["policy"].numpy().astype(dtype)
            return {"policy": torch.from_numpy(np.dtype(dtype).type(top) - state)}

    env = record(Unsigned([2, 5], compute_final_obs=True), tmp_path, video=False)
    env.reset()
    for _ in range(30):
        env.step(torch.zeros(2, 2))
    env.close()
    assert len(recording(tmp_path)) == 21
    for episode in recording(tmp_path):
        states = [[episode.env, episode.number, step] for step in range(episode.length + 1)]
        assert episode["policy"].dtype == episode["next", "policy"].dtype == dtype
        assert (top - episode["policy"]).tolist() == states[:-1]
        assert (top - episode["next", "policy"]).tolist() == states[1:]


@pytest.fixture
def capturing(monkeypatch):
    """Every tensor says that it is on CUDA, where a graph is captured while the list is not empty."""
    captures = []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(captures))
    with imitated_device():
        yield captures


def simulator_steps(folder):
    env = record(make(IsaacLab2, [99, 99]), folder, video=False)
    env.reset()
    return env, lambda: env.step(torch.zeros(2, 2))


def loop_steps(folder):
    env, recorder = IsaacLab2([99, 99]), LoopRecorder(folder, 2, "same_step", video=False)
    recorder.reset(env.reset()[0])
    return recorder, lambda: recorder.step(torch.zeros(2, 2), *env.step(None)[:4])


@pytest.mark.parametrize("ordinary", [0, 1, 40])
@pytest.mark.parametrize("start", [simulator_steps, loop_steps])
def test_a_captured_step_leaves_a_gap_and_one_warning(tmp_path, capturing, start, ordinary):
    env, step = start(tmp_path)
    for _ in range(ordinary):
        step()
    capturing.append(True)
    with pytest.warns(RecordkitWarning, match=r"CUDA graph.*add\(\)") as caught:
        step(), step()
    capturing.clear()
    step(), step()
    env.close()
    assert our_count(caught) == 1
    episodes = recording(tmp_path).filter(env=1).sort("number")
    stored = [[state[2] for state in rows(episode, ("next", "policy"))] for episode in episodes]
    assert stored == [[*range(1, ordinary + 1)]] * bool(ordinary) + [[ordinary + 3, ordinary + 4]]
    assert not episodes[-1].from_reset and "train/length" not in open_run(tmp_path).names()
