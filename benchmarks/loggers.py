"""Scalars per second on each backend, until they are flushed, beside TorchRL's logger."""

from benchmarks.harness import extra_memory, in_new_process, medians, report, scratch, timed  # isort: skip

import contextlib
import io
import os
import uuid
from functools import partial

import torchrl.record.loggers as upstream
from torchrl.record.loggers.trackio import TrackioLogger

import recordkit

# How many scalars each is given: enough for about a second of the slower side.
COUNTS = {"csv": 100_000, "tensorboard": 20_000, "wandb": 3000, "mlflow": 200, "trackio": 5000}
# The least rate for 1 and for 50 keys a call, as a multiple of TorchRL's. TensorBoard's logger
# writes every value twice, and has a target of its own. The others keep 0.85 of what they reached.
TARGETS = {
    "csv": {1: 0.85 * 2.7, 50: 0.85 * 3.0},
    "tensorboard": {1: 5, 50: 5},
    "wandb": {1: 0.85 * 0.62, 50: 0.85 * 0.67},
    "mlflow": {1: 0.85 * 42, 50: 0.85 * 3.0},
    "trackio": {1: 0.85 * 1.0, 50: 0.85 * 4.0},
}


def make(is_ours, backend, folder):
    name, module = uuid.uuid4().hex, recordkit if is_ours else upstream
    if backend == "mlflow":
        return module.MLFlowLogger(name, f"sqlite:///{folder}/mlflow.db", artifact_location=folder)
    if backend == "trackio":
        options = {"auto_log_cpu": False, "auto_log_gpu": False}
        return (partial(recordkit.TrackioLogger, log_dir=folder) if is_ours else TrackioLogger)(
            name, name, **options
        )
    return module.get_logger(
        backend, folder, name, wandb_kwargs={"offline": True, "log_env_packages": False}
    )


def rate(is_ours, backend, folder, keys):
    calls = (
        COUNTS[backend]
        // keys
        * (10 if keys > 1 and backend in ("wandb", "mlflow", "trackio") else 1)
    )
    metrics = {f"train/m{index}": index / 3 for index in range(keys)}

    def log():
        for step in range(calls):
            logger.log_metrics(metrics, step=step) if keys > 1 else logger.log_scalar(
                "train/x", 0.5, step=step
            )
        logger.flush()

    with contextlib.redirect_stdout(io.StringIO()):
        logger = make(is_ours, backend, folder)
        # TorchRL's Trackio logger cannot flush, so both are timed until they have finished.
        seconds = timed(log) + (backend == "trackio") * timed(logger.close)
    if backend == "mlflow":
        __import__("mlflow").end_run()
    return calls * keys / seconds


def memory(is_ours):
    with scratch() as folder:
        logger = make(is_ours, "csv", folder)
        with extra_memory() as peak:
            for step in range(1_000_000):
                logger.log_scalar("x", step / 3, step)
        logger.close()
    return peak[0]


def main():
    with scratch() as folder:
        os.environ["TRACKIO_DIR"] = folder
        for backend in COUNTS:
            for keys, factor in TARGETS[backend].items():
                own, peer = medians(
                    {side: partial(rate, side, backend, folder, keys) for side in (True, False)}
                ).values()
                figures = f"ours {own:,.0f}/s, TorchRL {peer:,.0f}/s, {own / peer:.2f}x"
                report(
                    f"{backend}, {keys} key(s) a call",
                    figures,
                    f"at least {factor:.2f}x",
                    own >= factor * peer,
                )
    own, peer = (in_new_process(memory, side) for side in (True, False))
    report(
        "Memory over a million scalars on CSV",
        f"ours {own:.0f} MB, TorchRL {peer:.0f} MB",
        "flat",
        own < 5,
    )


if __name__ == "__main__":
    main()
