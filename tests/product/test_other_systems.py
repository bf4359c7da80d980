"""The fallbacks for systems other than Linux."""

import os

import pytest

from recordkit import open_run
from tests.support.processes import python_with_torchrl


@pytest.mark.parametrize("has_links", [True, False])
def test_without_fork_and_with_open_files_locked(tmp_path, has_links):
    result = python_with_torchrl(
        f"""
        import os, pytest, torch._dynamo, torchrl.collectors.distributed, torchrl.envs
        import concurrent.futures.thread, psutil, minari
        from tests.product.other_system import enter
        enter(has_links={has_links})
        with open("held", "w"), pytest.raises(PermissionError):
            os.replace("held", "moved")

        from recordkit import *
        from tests.support.painted import *

        class Foreign:
            def log_video(self, name, video, step):
                self.video = video

        foreign = Foreign()
        for name, kind, backend in [
            *((kind, kind, "direct") for kind in ("mp4", "memmap", "pt", "mp4")),
            ("served", "mp4", "process"),
        ]:
            logger = CSVLogger(name, ".", kind, service_backend=backend)
            recorders = VideoRecorder(logger, "eval"), VideoRecorder(foreign, "eval"), TensorDictRecorder(logger)
            env = wrap(Painted(3), *recorders)
            run(env, 6), logger.log_hparams({{"a": 1}}), logger.log_array("a", torch.ones(9999))
            logger.log_video("again", foreign.video if env.transform[1].dump() else torch.ones(2, 3, 8, 8))
            env.close(), logger.close()
            assert clips(logger)[-2:] == [episode(0, 0, 3), episode(0, 1, 3)]
        assert foreign.video.shape[1] == 4

        episodes = open_run("mp4").recordings("episodes")
        assert [each.tensordict()["next", "reward"].sum() for each in episodes] == [3] * 4
        for kind in ("mp4", "gif", "png", "npz", "csv", "tensordict", "recording", "minari"):
            for _ in range(2):
                export(episodes[:1], f"out/{{kind}}-v0", format=kind, force=True)
        log_evaluation(CSVLogger("report", "."), Painted(3).rollout(3))
        """,
        tmp_path,
    )
    assert "Error" not in result.stderr


def test_a_reader_that_holds_a_file_for_a_moment(logger, monkeypatch):
    replace, refusals = os.replace, [PermissionError(13, "in use")] * 3

    def refuse_at_first(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", refuse_at_first)
    logger.log_hparams({"a": 1})
    assert open_run(logger.run_dir).hparams == {"a": 1}
