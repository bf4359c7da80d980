"""Recorders inside workers, which share one client."""

import multiprocessing
from functools import partial

import pytest
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import EnvCreator, ParallelEnv, SerialEnv

from recordkit import CSVLogger, dump_all, open_run
from tests.support.painted import clips, episode, run, wrap
from tests.support.processes import python
from tests.support.workers import assert_complete, make


@pytest.fixture
def owner(tmp_path):
    return CSVLogger("run", tmp_path, service_backend="process")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_parallel_env(owner, method):
    env = ParallelEnv(
        2, [partial(make, owner.client(), index) for index in range(2)], mp_start_method=method
    )
    run(env, 7)
    env.close()
    assert_complete(owner.run_dir)


def test_a_throwaway_env_leaves_nothing(owner):
    EnvCreator(partial(make, owner.client(), 0))
    owner.flush()
    assert not [path for path in owner.run_dir.glob("[!.]*/**/*") if path.is_file()]


@pytest.mark.parametrize("kind", [SerialEnv, partial(ParallelEnv, mp_start_method="fork")])
def test_dump_all(owner, kind):
    env = wrap(kind(2, [partial(make, owner.client(), index) for index in range(2)]))
    run(env, 1)
    dump_all(env, step=5)
    found = open_run(owner.run_dir)
    assert [step for step, _ in found.clips("eval")] == [5, 5]
    assert sorted(clips(owner)) == [episode(0, 0, 1), episode(1, 0, 1)]
    assert [each.end for each in found.recordings("episodes")] == ["open", "open"]
    env.close()


@pytest.fixture
def start_method():
    """Sets how collectors start their workers. A spawned one takes seconds to import TorchRL."""
    before = multiprocessing.get_start_method(allow_none=True)
    yield partial(multiprocessing.set_start_method, force=True)
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize(("dumps", "method"), [(False, "spawn"), (True, "fork")])
def test_a_multi_process_collector_that_never_closes_its_envs(owner, start_method, dumps, method):
    start_method(method)
    makers = [partial(make, owner.client(), index) for index in range(2)]
    collector = MultiSyncCollector(makers, frames_per_batch=14, total_frames=-1)
    next(iter(collector))
    if dumps:
        dump_all(collector)
        assert_complete(owner.run_dir)
    collector.shutdown()
    assert_complete(owner.run_dir)


def test_an_async_collector_loses_nothing_at_shutdown(owner, start_method):
    start_method("fork")
    makers = [partial(make, owner.client(), index) for index in range(2)]
    collector = MultiAsyncCollector(makers, frames_per_batch=7, total_frames=-1)
    next(iter(collector))
    collector.shutdown()
    recording = open_run(owner.run_dir).recordings("episodes")
    assert not recording.filter(end="open") and not list(owner.run_dir.rglob("*.partial.*"))
    assert sum(len(clip) - 1 for clip in clips(owner)) == recording.summary()["length"].sum() >= 7


def test_the_service_outlasts_workers_that_are_still_up_at_exit(tmp_path):
    python(
        """
        import atexit, multiprocessing
        from recordkit import CSVLogger
        from tests.support.painted import run
        from tests.support.workers import make

        def work(client, index):
            exiting.wait()
            run(make(client, index), 7)

        context = multiprocessing.get_context("fork")
        exiting = context.Event()
        atexit.register(exiting.set)  # Runs after the logger's own exit hook.
        owner = CSVLogger("run", ".", service_backend="process")
        for index in range(2):
            context.Process(target=work, args=(owner.client(), index)).start()
        """,
        tmp_path,
    )
    assert_complete(tmp_path / "run")
