"""Each backend, and how to read back what its real SDK wrote."""

import io
import json
import os
import subprocess
import sys
import uuid
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

import recordkit
from tests.support.painted import decode, read


class Written:
    """Lists of (step, value) by name, for each kind."""

    def __init__(self):
        self.scalars, self.videos, self.images = (defaultdict(list) for _ in range(3))
        self.histograms, self.texts = defaultdict(list), defaultdict(list)
        self.hparams = {}


def shown(path):
    return [read(frame) for frame in decode(path)]


def files_with(secret, folder):
    return [path for path in folder.rglob("*") if path.is_file() and secret in path.read_bytes()]


def read_csv(logger):
    run, found = recordkit.open_run(logger.run_dir), Written()
    for name in run.names():
        found.scalars[name] = list(zip(*(each.tolist() for each in run.scalars(name)), strict=True))
    for name in run.names("clips"):
        found.videos[name] = [(step, shown(clip.path)) for step, clip in run.clips(name)]
    for name in run.names("images"):
        found.images[name] = [(step, np.array(Image.open(path))) for step, path in run.images(name)]
    for name in run.names("histograms"):
        found.histograms[name] = [
            (step, each.counts.tolist()) for step, each in run.histograms(name)
        ]
    found.texts.update({name: run.texts(name) for name in run.names("texts")})
    found.hparams = run.hparams
    return found


def read_tensorboard(logger):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.plugins.hparams import metadata

    found = Written()
    for path in sorted(logger.run_dir.glob("events.*"), key=lambda path: path.stat().st_mtime_ns):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                kind = value.metadata.plugin_data.plugin_name or value.WhichOneof("value")
                if kind == "simple_value":
                    found.scalars[value.tag].append((event.step, value.simple_value))
                elif kind == "histo":
                    found.histograms[value.tag].append((event.step, list(value.histo.bucket)))
                elif kind == "text":
                    found.texts[value.tag].append((event.step, value.tensor.string_val[0].decode()))
                elif kind == "hparams":
                    info = metadata.parse_session_start_info_plugin_data(
                        value.metadata.plugin_data.content
                    )
                    found.hparams |= {
                        k: getattr(v, v.WhichOneof("kind")) for k, v in info.hparams.items()
                    }
                elif (
                    image := Image.open(io.BytesIO(value.image.encoded_image_string))
                ).format == "GIF":
                    frames = [
                        read(np.array(each.convert("RGB")))
                        for each in ImageSequence.Iterator(image)
                    ]
                    found.videos[value.tag].append((event.step, frames))
                else:
                    found.images[value.tag].append((event.step, np.array(image)))
    return found


def wandb_records(logger):
    for path in sorted(logger.run_dir.glob("wandb/offline-run-*/*.wandb")):
        # An old W&B cannot print its own log, so `make lowest` names a Python with a newer one.
        reader = os.environ.get("PYTHON_WITH_NEW_WANDB", sys.executable)
        command = [reader, "-m", "wandb", "leet", "inspect", "--json", path]
        for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines():
            yield path.parent / "files", json.loads(line)


def read_wandb(logger):
    found, axes = Written(), {}
    for files, record in wandb_records(logger):
        if "step_metric" in record.get("metric", {}):
            axes[record["metric"]["name"]] = record["metric"]["step_metric"]
        found.hparams |= record.get("config", {}).get("update", {})
        row = record.get("history", {}).get("item", {})
        for name in axes:
            parts = {key[len(name) + 1 :]: row[key] for key in row if key.startswith(f"{name}.")}
            row |= {name: parts} if "_type" in parts else {}
        for name in row.keys() & axes.keys():
            value, step = row[name], row[axes[name]]
            value = float(value) if value in ("NaN", "Infinity", "-Infinity") else value
            if not isinstance(value, dict):
                (found.texts if isinstance(value, str) else found.scalars)[name].append(
                    (step, value)
                )
            elif value["_type"] == "histogram":
                found.histograms[name].append((step, value["values"]))
            elif value["_type"] == "video-file":
                found.videos[name].append((step, shown(files / value["path"])))
            else:
                found.images[name].append((step, np.array(Image.open(files / value["path"]))))
    return found


def read_mlflow(logger):
    import mlflow

    client, found = mlflow.MlflowClient(logger.tracking_uri), Written()
    run = client.get_run(logger.id)
    for name in run.data.metrics:
        history = sorted(client.get_metric_history(logger.id, name), key=lambda m: m.timestamp)
        found.scalars[name] = [(each.step, each.value) for each in history]
    found.hparams = run.data.params
    root = Path(run.info.artifact_uri.removeprefix("file://"))
    readers = {
        "videos": shown,
        "images": lambda path: np.array(Image.open(path)),
        "histograms": lambda path: json.loads(path.read_text())["counts"],
        "texts": Path.read_text,
    }
    for kind, reader in readers.items():
        for path in sorted(root.glob(f"{kind}/**/step_*")):
            name = path.parent.relative_to(root / kind).as_posix()
            getattr(found, kind)[name].append((int(path.name[5:17]), reader(path)))
    return found


def read_trackio(logger):
    from trackio.sqlite_storage import SQLiteStorage
    from trackio.utils import MEDIA_DIR

    found = Written()
    for row in SQLiteStorage.get_logs(logger.project, logger.experiment.name):
        step = row.pop("step")
        for name, value in row.items():
            if not isinstance(value, dict):
                if name != "timestamp":
                    found.scalars[name].append((step, float(value)))
            elif "histogram" in value["_type"]:
                found.histograms[name].append((step, value["values"]))
            elif "markdown" in value["_type"]:
                found.texts[name].append((step, value["_value"]))
            elif "video" in value["_type"]:
                found.videos[name].append((step, shown(MEDIA_DIR / value["file_path"])))
            else:
                found.images[name].append(
                    (step, np.array(Image.open(MEDIA_DIR / value["file_path"])))
                )
    found.hparams = SQLiteStorage.get_run_config(logger.project, logger.experiment.name) or {}
    return found


class Backend:
    def __init__(self, name, folder, database):
        self.name, self.folder = name, folder
        self.run_name = f"run{uuid.uuid4().hex[:6]}"
        self.database = database

    def make(self, **options):
        name, folder = self.run_name, self.folder
        if self.name == "multi":
            return recordkit.MultiLogger([recordkit.CSVLogger(name, folder, **options)])
        if self.name == "process":
            return recordkit.CSVLogger(name, folder, service_backend="process", **options)
        options |= {
            "wandb": {"offline": True, "log_env_packages": False},
            "mlflow": {"tracking_uri": self.database},
            "trackio": {"project": name, "auto_log_cpu": False, "auto_log_gpu": False},
        }.get(self.name, {})
        return recordkit.get_logger(self.name, folder, name, **options)

    def read(self, logger):
        logger.close()
        return globals().get(f"read_{self.name}", read_csv)(logger)
