"""Run with ``pytest -m cuda``."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from tensordict import TensorDict

from recordkit import (
    EpisodeStats,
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
from tests.support.simulators import Balls, put_balls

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
