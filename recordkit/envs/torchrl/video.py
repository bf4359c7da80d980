"""``VideoRecorder``, the recorder of clips as a TorchRL transform."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from recordkit._base.dtypes import as_key, as_keys, spelled
from recordkit.envs.options import KeysOption, Setup, video_setup
from recordkit.envs.torchrl import envs
from recordkit.envs.torchrl.base import RecorderTransform, setting
from recordkit.envs.torchrl.batches import step_call
from recordkit.errors import InputError, require
from recordkit.loggers.foreign import LoggerLike
from recordkit.pictures.overlay import Overlay
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call
from recordkit.tape.selection import GlobalStep, KeepRule, Trigger, When
from recordkit.tape.source import Source


class VideoRecorder(RecorderTransform):
    """A transform that records an env's pixels, or renders it, into one clip per episode.

    A step only copies the frame, and waits only if the buffer is full. A clip is handed to the
    logger on reset, on ``dump()``, on close and at exit.

    Args:
        logger: a recordkit logger, or any object with ``log_video(name, video, step)``. With None,
            the frames are only kept for ``to_animation``.
        tag: the name under which the clips are logged.
        in_keys: the keys to film. By default ``"pixels"``, or without that key ``env.render()``.
        skip: keep every ``skip``-th frame, and the first and last.
        center_crop: the side, in pixels, of a square to cut from the middle of each frame.
        make_grid: whether sub-envs share one clip or each have their own. By default they share
            one, unless ``when``, ``keep`` or ``lookback`` chooses among their episodes.
        out_keys: keys to which the frames are also written, unchanged.
        fps: the clip's frame rate. By default the logger's, or else the env's real speed.
        max_frames: the most frames in a clip. Later ones are left out. With
            ``when=Every.steps(n)``, a clip is a stretch of this many frames, across resets.
        dump_on_done: whether to log a clip as soon as the env is done, and not at the reset.
        dump_on_reset: whether a reset ends the clip. If not, it spans episodes until ``dump()``.
        envs: the indices of the sub-envs to record. By default all.
        when: which episodes to record: an ``Every``, or a function of the episode's number. By
            default all.
        keep: which finished episodes to keep: a ``Keep``, or a function of an ``Outcome``, which
            runs on a background thread.
        lookback: hold this many recent steps in memory, and save them only when triggered.
        trigger: what saves the ``lookback``, besides ``trigger()``: ``"nonfinite"`` (the default)
            for a NaN or an infinity, a function of the step's tensordict that returns true, or
            ``"manual"`` for nothing else.
        overlay: True draws the episode, step, reward and return under each picture. A list of keys,
            or an ``Overlay``, adds more.
        global_step: the step to log each clip at: ``"frames"`` for the env's frames before it, a
            function that returns the training step, or ``"latest"`` for the highest step that the
            run has logged. By default 0, 1, 2 and so on.
        buffer_bytes: the size of the buffer in which steps wait to be written. When it is full the
            env waits.
        **kwargs: the options below. Any other is passed to ``log_video``, if the logger is another
            library's.

    Keyword Args:
        codec, crf, preset: the name of a PyAV encoder, its quality (lower is better) and its speed.
            By default H.264.
        lossless: whether to store the exact pixels, as RGB H.264, which browsers don't play.
        size: scale the frames so that their longer side has this length, or to ``(height, width)``.
        layout: the frames' axes where they are ambiguous, such as ``"CHW"``, or ``"SHW"`` for a
            stack of gray frames.
        value_range: the ``(low, high)`` of values that are in neither [0, 1] nor [0, 255].
        colormap: the colours for one channel: a matplotlib name, rows of RGB, or ``"palette"`` for
            ids. It may be a dict by key, as may ``center_crop``, ``size``, ``layout`` and
            ``value_range``.
        part_frames: the number of frames after which a grid's clip ends. By default 1,000.
        max_bytes, on_full: with ``on_full="drop_oldest"``, the run's oldest episodes and clips are
            deleted to stay within ``max_bytes``.
        start_step: the frame count to start from. By default, where this tag last stopped.
        memory_bytes: the memory budget of all the env's recorders together. By default 2 GiB.
    """

    logger, tag, skip, fps = (setting(name) for name in ("logger", "tag", "skip", "fps"))
    center_crop, make_grid = setting("center_crop"), setting("make_grid")
    max_frames, dump_on_done = setting("max_frames"), setting("dump_on_done")

    def __init__(
        self,
        logger: LoggerLike | None,
        tag: str | None,
        in_keys: KeysOption = None,
        skip: int | None = None,
        center_crop: int | None = None,
        make_grid: bool | None = None,
        out_keys: KeysOption = None,
        fps: float | None = None,
        max_frames: int | None = None,
        dump_on_done: bool = False,
        *,
        dump_on_reset: bool = True,
        envs: Sequence[int] | None = None,
        when: When = None,
        keep: KeepRule = None,
        lookback: int | None = None,
        trigger: Trigger = None,
        overlay: Overlay | Sequence[object] | bool | None = None,
        global_step: GlobalStep = None,
        buffer_bytes: int | None = None,
        **kwargs: object,
    ) -> None:
        sources = [spelled(key) for key in as_keys("pixels" if in_keys is None else in_keys)]
        targets = sources if out_keys is None else [spelled(key) for key in as_keys(out_keys)]
        if len(targets) != len(sources):
            raise InputError(f"out_keys must have one key for each of in_keys, {sources}.")
        settings: dict[str, object] = dict(
            kwargs,
            logger=logger,
            tag=tag,
            in_keys="pixels" if in_keys is None else in_keys,
            skip=1 if skip is None else skip,
            center_crop=center_crop,
            make_grid=make_grid,
            fps=fps,
            max_frames=max_frames,
            dump_on_done=dump_on_done,
            dump_on_reset=dump_on_reset,
            envs=envs,
            when=when,
            keep=keep,
            lookback=lookback,
            trigger=trigger,
            overlay=overlay,
            global_step=global_step,
            buffer_bytes=buffer_bytes,
        )
        super().__init__(self._setup_for(settings), in_keys=sources, out_keys=targets)
        self._settings = settings

    @staticmethod
    def _setup_for(settings: Mapping[str, Any]) -> Setup:
        options = dict(settings)
        return video_setup(options.pop("logger"), options.pop("tag"), options)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for source, target in self._copies:
            if source not in observation_spec.keys(True):
                raise InputError(f"out_keys needs the key {source!r}, which the env doesn't have.")
            observation_spec[target] = observation_spec[source].clone()
        return observation_spec

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Record the frames in ``tensordict``, as from a replay buffer, and return it.

        The frames along its batch axes are recorded in order, or with ``make_grid`` as one grid.
        """
        keys = as_keys(self._settings["in_keys"], list(map(as_key, tensordict.keys(True, True))))
        pictures = {key: tensordict.get(key, None) for key in keys}
        if missing := [spelled(key) for key, value in pictures.items() if value is None]:
            present = list(tensordict.keys(True, True))
            raise InputError(
                f"There is no {missing[0]!r} to record. The keys present are: {present}."
            )
        frame_axes = tuple(tensordict.batch_size)
        first = pictures[keys[0]]
        has_more_axes = hasattr(first, "is_cpu") and first.ndim - len(frame_axes) > 3
        if has_more_axes and "layout" not in self._settings:
            frame_axes = tuple(first.shape[:-3])
        frames = TensorDict(pictures, batch_size=frame_axes)
        link = self._shared.link(None)
        batch = frame_axes if self.make_grid else ()
        if link.batch != batch:
            link.recorder.bind(Source(batch, observation_keys=frozenset(keys)), EnvContext())
            link.batch = batch
        for frame in [frames] if self.make_grid or not frame_axes else frames.reshape(-1).unbind(0):
            link.recorder.before_step(Call)
            link.recorder.step(Call(step_call(frame.empty(), frame, {}).row), Call)
        return self._copy_keys(tensordict)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.forward(next_tensordict) if envs.env_of(self) is None else next_tensordict

    def _apply_transform(self, observation: Tensor) -> Tensor:
        self.forward(TensorDict({self.in_keys[0]: observation}))
        return observation

    # For users of torchrl.record.
    def to_animation(
        self,
        *,
        title: str | None = None,
        interval: int = 50,
        repeat_delay: int = 1000,
        clear: bool = False,
    ) -> Any:
        """Return the current clip, or else the last one, as a matplotlib animation in memory.

        An MP4 must be finished before it can be read, so later steps go into a new clip.

        Args:
            title: the figure's title.
            interval: the milliseconds between frames.
            repeat_delay: the milliseconds before it plays again.
            clear: whether to discard the current clip instead of logging it.
        """
        pyplot = require("matplotlib.pyplot", "plots")
        frames = [
            frame.copy()
            for tape in self._clip_tapes()
            for frame in tape.frames_so_far(discard=clear)
        ]
        if not frames:
            raise RuntimeError("to_animation() needs a recorded frame. Run the env first.")
        figure, axes = pyplot.subplots()
        axes.set_axis_off()
        axes.set_title(title or "")
        artists = [[axes.imshow(frame, animated=True)] for frame in frames]
        return require("matplotlib.animation", "plots").ArtistAnimation(
            figure, artists, interval=interval, repeat_delay=repeat_delay, blit=True
        )
