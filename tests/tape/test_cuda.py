"""Run with ``make gpu``, or ``pytest -m cuda``."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import step_mdp

from recordkit import (
    EpisodeStats,
    LoopRecorder,
    RecordkitWarning,
    TensorDictRecorder,
    VideoRecorder,
    open_recording,
    open_run,
    record,
)
from tests.support.episodes import assert_holds
from tests.support.painted import (
    Painted,
    Rendered,
    clips,
    episode,
    read_grid,
    run,
    total_reward,
    wrap,
)
from tests.support.playing import episodes_of
from tests.support.processes import eventually
from tests.support.simulators import Balls, IsaacLab2, make, put_balls

pytestmark = pytest.mark.cuda
LENGTHS = [2, 3, 7]


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def produce(env, rollout, device):
    """Drive the hooks from one buffer that is overwritten at once, behind a long kernel."""
    steps = rollout.to(device).unbind(1)
    buffer, ballast = steps[0].clone(), torch.ones(2048, 2048, device=device)
    env.reset_keys, env.observation_spec, env.state_keys  # noqa: B018 - cached, as in a real run
    with no_synchronisation():
        mask, hooks = buffer.empty(), env.transform
        for step in steps:
            ballast @ ballast
            buffer.update_(step)
            hooks._reset(hooks._reset_env_preprocess(mask), buffer.exclude("next", "action"))
            hooks._step(hooks._inv_call(buffer.exclude("next")), buffer["next"])
            mask = TensorDict(_reset=step["next", "done"], batch_size=step.batch_size)
            buffer.zero_()


@pytest.mark.parametrize(
    "setting", ["default", "stream", "inference", "last_gpu", "float", "default_device"]
)
def test_exact_without_synchronising(exact, setting):
    device = torch.device("cuda", torch.cuda.device_count() - 1 if setting == "last_gpu" else 0)
    pixels = (lambda x: x.movedim(-1, -3) / 255) if setting == "float" else (lambda x: x)
    rollout = run(Painted(LENGTHS, pixels=pixels), 84)
    env = wrap(
        Painted(LENGTHS, pixels=pixels, device=device),
        VideoRecorder(exact, "each", envs=[2, 0], make_grid=False, buffer_bytes=200_000),
        VideoRecorder(exact, "grid"),
        TensorDictRecorder(exact, buffer_bytes=500_000),
        EpisodeStats(exact),
    )
    torch.cuda.synchronize(device)
    contexts = {
        "stream": lambda: torch.cuda.stream(torch.cuda.Stream()),
        "inference": torch.inference_mode,
        "default_device": lambda: device,
    }
    with contexts.get(setting, nullcontext)():
        produce(env, rollout, device)
    env.close()
    assert_holds(exact.run_dir / "episodes/episodes", rollout)
    assert clips(exact, "each_env2") == [episode(2, number, 7) for number in range(12)]
    assert [tiles[1][2] for tiles in clips(exact, "grid", read_grid)[0]][:7] == [
        0,
        1,
        2,
        3,
        1,
        2,
        3,
    ]
    returns = open_run(exact.run_dir).scalars("episode/return")[1]
    assert set(returns) == {total_reward(index, length) for index, length in enumerate(LENGTHS)}


def test_a_real_rollout_after_moving_the_env(logger):
    env = wrap(
        Painted(LENGTHS),
        VideoRecorder(logger, "eval", make_grid=False, size=96),
        TensorDictRecorder(logger),
    )
    env.rollout(2)
    env = env.to("cuda")
    env.base_env.__dict__.update(
        {n: getattr(env.base_env, n).cuda() for n in ("lengths", "ids", "episodes", "steps")}
    )
    weight = torch.ones((), device="cuda", requires_grad=True)
    run(env, 7, lambda td: env.rand_action(td).set("value", td["observation"] * weight))
    env.close()
    assert clips(logger, "eval_env2") == [episode(2, 0, 2), episode(2, 1, 7)]
    assert open_run(logger.run_dir).recordings("episodes").filter(env=2)[1]["value"][
        -1
    ].tolist() == [2, 1, 6]


@pytest.mark.parametrize(("native", "most"), [(False, 31), (True, 301)])
@pytest.mark.filterwarnings("ignore:.*lack their terminal frames")
def test_only_what_is_due_is_rendered(tmp_path, native, most):
    env = record(Rendered(30, native=native, device="cuda"), tmp_path)
    run(env, 600)
    env.close()
    assert 0 < env.base_env.renders <= most


def test_a_capture_survives_a_chunk_that_the_worker_sends(tmp_path):
    env = wrap(Painted(LENGTHS, device="cuda"), TensorDictRecorder(tmp_path))
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    rollout = run(env, 10)
    with torch.cuda.graph(graph):
        counter += 1
        eventually(lambda: open_recording(tmp_path).summary()["length"].sum() == 30)
    graph.replay()
    env.close()
    assert counter.item() == 1
    assert_holds(tmp_path, rollout.cpu())


def test_log_metrics_waits_once(logger):
    metrics = {
        f"m{index}": torch.tensor(index, device="cuda").to(dtype)
        for index, dtype in enumerate([torch.half, torch.long] * 9)
    }
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            assert logger.log_metrics(metrics) == {f"m{index}": index for index in range(18)}
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:The env resets within its step")
def test_a_simulators_state_is_kept_without_synchronising(tmp_path):
    state = (lambda env: (env.place, env.age), put_balls)
    with torch.device("cuda"):
        env = record(Balls(3), tmp_path, video=False, state=state)
        env.reset()
        action = torch.full((3, 1), 5.0)
        env.step(action)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(12):
                env.step(action)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        env.close()
        episode, other = episodes_of(tmp_path).where("env == 2")[1], Balls(2)
        episode.restore(other, 3, state=state)
    assert other.place.is_cuda and other.place[1].tolist() == episode["observation"][3].tolist()


UNSIGNED = ["uint16", "uint32", "uint64"]


def unsigned_rows(dtype):
    """Eight rows for three envs, on the host and on the GPU, which no signed type or float holds.

    They are made in numpy, because torch has few CUDA kernels for these types.
    """
    below_top = np.arange(8 * 3 * 2, dtype=dtype).reshape(8, 3, 2)
    rows = np.iinfo(dtype).max - below_top
    rows[..., 0] = below_top[..., 0]
    return rows, torch.from_numpy(rows).to("cuda")


def assert_stored(episodes, key, rows):
    """Each env's episodes, end to end, must have its column of ``rows``, in the same dtype."""
    for index in range(rows.shape[1]):
        parts = [episode[key] for episode in episodes.filter(env=index).sort("number")]
        assert {part.dtype for part in parts} == {rows.dtype}
        assert np.concatenate(parts).tolist() == rows[:, index].tolist()


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_integers_are_exact_in_a_torchrl_env(tmp_path, dtype):
    rows, on_device = unsigned_rows(dtype)
    remaining = iter(on_device)

    def policy(tensordict):
        return env.rand_action(tensordict).set("code", next(remaining))

    env = wrap(Painted([8] * 3, device="cuda"), TensorDictRecorder(tmp_path))
    state = env.reset()
    for _ in rows:
        state = step_mdp(env.step(policy(state)), keep_other=False)
    env.close()
    assert_stored(open_recording(tmp_path), "code", rows)


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_integers_are_exact_in_a_loop_that_resets_within_its_step(tmp_path, dtype):
    rows, on_device = unsigned_rows(dtype)
    finals, finals_on_device = rows[::-1], torch.from_numpy(rows[::-1].copy()).to("cuda")
    ends = np.arange(8)[:, None] % np.array(LENGTHS) == 0
    ends_on_device, reward = torch.from_numpy(ends).to("cuda"), torch.ones(3, device="cuda")
    with LoopRecorder(tmp_path, 3, "same_step") as recorder:
        recorder.reset(on_device[0])
        for step in range(1, 8):
            row, final = on_device[step], finals_on_device[step]
            recorder.step(row, row, reward, ends_on_device[step], final_observation=final)
    episodes = episodes_of(tmp_path)
    assert_stored(episodes, "observation", rows[:-1])
    assert_stored(episodes, "action", rows[1:])
    assert_stored(episodes, ("next", "observation"), np.where(ends[..., None], finals, rows)[1:])


@pytest.mark.parametrize("dtype", UNSIGNED)
@pytest.mark.filterwarnings("ignore:The env resets within its step")
def test_unsigned_integers_are_exact_in_a_simulator(tmp_path, dtype):
    rows, on_device = unsigned_rows(dtype)
    remaining = iter(on_device)

    class Unsigned(IsaacLab2):
        def observe(self):
            return {"policy": next(remaining)}

    env = record(Unsigned(LENGTHS, "cuda"), tmp_path, video=False)
    env.reset()
    for action in on_device[1:]:
        env.step(action)
    env.close()
    assert_stored(episodes_of(tmp_path), "policy", rows[:-1])
    assert_stored(episodes_of(tmp_path), "action", rows[1:])


def capture_and_replay(step):
    """Take three steps in Python, and replay a fourth twice from a CUDA graph."""
    for _ in range(3):
        step()
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(RecordkitWarning, match="CUDA graph"), torch.cuda.graph(graph):
        step()
    graph.replay(), graph.replay()
    torch.cuda.synchronize()


def assert_only_the_steps_in_python_are_stored(folder, key):
    observed = [episode["next", key].tolist() for episode in episodes_of(folder).sort("env")]
    assert observed == [[[index, 0, step] for step in (1, 2, 3)] for index in range(3)]


def test_a_simulators_step_warns_when_it_is_captured(tmp_path):
    env = record(make(IsaacLab2, [50] * 3, device="cuda"), tmp_path, video=False)
    action = torch.zeros(3, 2, device="cuda")
    env.reset()
    capture_and_replay(lambda: env.step(action))
    env.close()
    assert_only_the_steps_in_python_are_stored(tmp_path, "policy")


def test_a_loop_recorders_step_warns_when_it_is_captured(tmp_path):
    env, action = IsaacLab2([50] * 3, "cuda"), torch.zeros(3, 2, device="cuda")

    def step():
        observation, reward, terminated, truncated, _ = env.step(action)
        recorder.step(action, observation["policy"], reward, terminated, truncated)

    with LoopRecorder(tmp_path, 3, "none") as recorder:
        recorder.reset(env.reset()[0]["policy"])
        capture_and_replay(step)
    assert_only_the_steps_in_python_are_stored(tmp_path, "observation")
