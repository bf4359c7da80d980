"""Loggers to host. This module doesn't import torch, so neither does their service."""

import os
import sys
import threading

from recordkit import CSVLogger, Logger


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Custom(CSVLogger):
    def log_facts(self):
        return {"pid": os.getpid(), "has_torch": "torch" in sys.modules}

    def log_echo(self, value):
        return value

    def log_failure(self, kind):
        raise Odd(1, 2) if kind == "odd" else ValueError("bad value")

    def log_blocked(self, pipe):
        """Returns once something has been written to the named pipe."""
        with open(pipe) as file:
            return file.read()


class Plain:
    """Not a Logger at all."""

    def __init__(self):
        self.calls, self.lock = [], threading.Lock()

    def log_scalar(self, name, value, step=None):
        self.calls.append((name, value, step))

    def log_video(self, name, video, step):
        self.calls.append((name, tuple(video.shape), step))

    def log_calls(self):
        return self.calls


def count_up(client, name, count, go=None):
    if go is not None:
        go.wait()
    for value in range(count):
        client.log_scalar(name, value)


class Hanging(CSVLogger):
    def flush_backend(self):
        """Returns once the named pipe beside the run has been written to."""
        (self.run_dir.parent / "pipe").read_text()


class Theirs(Logger):
    """As written for TorchRL, with a timeout of its own."""

    def __init__(self, folder, timeout=None):
        super().__init__("run", folder)
        self.calls = [timeout]

    def log_scalar(self, name, value, step=None):
        self.calls.append(value)

    def log_hparams(self, cfg):
        self.calls.append(cfg)

    def log_calls(self):
        return self.calls
