"""A real local Ray. Each test starts one, in isolation, and checks several things on it."""

from tests.service.isolated import run_isolated


def test_clients_collectors_and_the_monitor(tmp_path):
    run_isolated(
        """
        from tests.service.isolated import enter
        from functools import partial
        import pytest
        from torchrl.envs import ParallelEnv
        from recordkit import CSVLogger, dump_all, open_run
        from tests.support.hosted import Custom, count_up
        from tests.support.painted import run
        from tests.support.workers import assert_complete, make

        if __name__ == "__main__":
            enter()
            import ray
            from recordkit import Every, LoggerMonitor, RayLogger, ServiceError
            from torchrl.collectors.distributed import RayCollector
            from torchrl.data import LazyTensorStorage, RayReplayBuffer

            from recordkit import record
            from tests.support.gym_painted import GymPainted, play

            config = {"include_dashboard": False, "num_cpus": 4, "object_store_memory": 200 << 20}
            owner = Custom("calls", ".", service_backend="ray", service_backend_options={"ray_init_config": config})
            client = owner.client()
            assert client.log_echo([1]) == [1] and not client.log_facts()["has_torch"]
            with pytest.raises(ValueError, match="bad value"):
                client.log_failure("value")
            ray.get([ray.remote(count_up).remote(client, f"w{i}", 50) for i in range(2)])
            assert open_run("calls").scalars("w1")[1].tolist() == list(range(50))

            with RayLogger(CSVLogger, "parallel", ".") as logger:
                makers = [partial(make, logger.client(), i) for i in range(2)]
                env = ParallelEnv(2, makers, mp_start_method="spawn")
                run(env, 7), env.close()
            assert_complete(logger.run_dir)

            with RayLogger(CSVLogger, "collected", ".") as logger:
                makers = [partial(make, logger.client(), i) for i in range(2)]
                collector = RayCollector(
                    makers, frames_per_batch=14, total_frames=1400, sync=True, remote_configs={"num_cpus": 0.1}
                )
                buffer = RayReplayBuffer(storage=partial(LazyTensorStorage, 99), remote_config={"num_cpus": 0})
                with LoggerMonitor(owner, background=False, on_error="raise") as monitor:
                    monitor.watch(collector, name="c", schedule=Every.counter("frames", 5))
                    monitor.watch(buffer, name="b", step="write_count")
                    batches = iter(collector)
                    buffer.extend(next(batches).reshape(-1))
                dump_all(collector)
                steps = int(open_run(logger.run_dir).recordings("episodes").summary()["length"].sum()) // 2
                assert_complete(logger.run_dir, steps)
                assert open_run("calls").scalars("c/frames")[1][-1] == 2 * steps >= 14
                assert open_run("calls").scalars("b/write_count")[0][-1] == 2 * steps
                collector.shutdown()

            for sync in (True, False):  # At the end of its loop, the collector kills its workers.
                with RayLogger(CSVLogger, f"ended{sync}", ".") as logger:
                    makers = [partial(make, logger.client(), i) for i in range(2)]
                    collector = RayCollector(
                        makers, frames_per_batch=14, total_frames=28, sync=sync, remote_configs={"num_cpus": 0.1}
                    )
                    frames = sum(batch.numel() for batch in collector)
                found = open_run(logger.run_dir)
                recorded = found.recordings("episodes").summary()
                assert recorded["length"].sum() >= frames and "open" not in recorded["end"]
                clips = [clip for name in found.names("clips") for _, clip in found.clips(name)]
                assert sorted(len(list(clip.frames())) - 1 for clip in clips) == sorted(recorded["length"])

            with RayLogger(CSVLogger, "rolling", ".") as logger:
                for _ in range(2):
                    options = {"video": False, "max_bytes": 200_000, "on_full": "drop_oldest"}
                    play(record(GymPainted(50), logger.client(), **options), 4000)
                play(record(GymPainted(2), logger.client(), tag="eval", global_step="latest"), 2)
            found = open_run(logger.run_dir)
            assert found.dropped and found.recordings("train")[-1].number == 159
            assert found.scalars("train/return")[0][-1] == found.scalars("eval/return")[0][0] == 8000

            ray.kill(owner._actor)
            with pytest.raises(ServiceError):
                while True:
                    client.log_echo(1)
            with pytest.raises(ServiceError):
                owner.close()
            ray.shutdown()
        """,
        tmp_path,
    )


def test_two_nodes_whose_folders_differ(tmp_path):
    run_isolated(
        """
        from tests.service.isolated import enter
        enter()
        import ctypes, os, subprocess
        import numpy as np, ray
        from ray.cluster_utils import Cluster
        from recordkit import *
        from tests.support.painted import *

        os.mkdir("disk")
        disk = os.path.abspath("disk")
        small = {"num_cpus": 1, "object_store_memory": 100 << 20}
        cluster = Cluster(True, head_node_args=small | {"include_dashboard": False, "resources": {"head": 1}})
        try:
            # The second node gets mounts of its own, with an empty file system at that path.
            libc, own_mounts = ctypes.CDLL(None), 0x20000
            assert libc.unshare(own_mounts) == 0
            subprocess.run(["mount", "-t", "tmpfs", "none", disk], check=True)
            cluster.add_node(resources={"far": 1}, **small)
            assert libc.unshare(own_mounts) == 0
            subprocess.run(["umount", disk], check=True)
            ray.init(address=cluster.address)

            def noisy(pixels):
                return torch.cat([pixels, torch.randint(256, (2000, 48, 3), dtype=torch.uint8)])

            @ray.remote(resources={"far": 1})
            def work(client):
                assert os.listdir(disk) == []
                env = wrap(Painted(30, pixels=noisy), VideoRecorder(client, "eval"), TensorDictRecorder(client))
                rollout = env.rollout(30)
                env.close()
                assert os.listdir(disk) == []
                return rollout["next", "pixels"].numpy()

            options = {"ray_actor_options": {"resources": {"head": 1}}}
            with RayLogger(CSVLogger, "run", disk, "memmap", **options) as owner:
                pixels = ray.get(work.remote(owner.client()))
            found = open_run(owner.run_dir)
            assert pixels.nbytes > 8 << 20
            assert np.array_equal(found.recordings("episodes")[0]["next", "pixels"], pixels)
            assert np.array_equal(list(found.clips("eval")[0][1].frames())[1:], pixels)
        finally:
            ray.shutdown(), cluster.shutdown()
        """,
        tmp_path,
    )
