"""``VideoRecorder``, the recorder of clips as a TorchRL transform."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tensordict import TensorDict

from recordkit._base.dtypes import as_key, as_keys, spelled
from recordkit.envs.options import KeysOption, Setup, video_setup
from recordkit.envs.torchrl import envs
from recordkit.envs.torchrl.base import Link, RecorderTransform, setting
from recordkit.envs.torchrl.leaves import step_call
from recordkit.envs.torchrl.render import PixelRenderTransform, RenderState
from recordkit.errors import InputError, require
from recordkit.loggers.foreign import LoggerLike
from recordkit.pictures.overlay import Overlay
from recordkit.sinks.video.tape import ClipTape
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call
from recordkit.tape.selection import GlobalStep, KeepRule, Trigger, When
from recordkit.tape.source import Source


def follow_switches(link: Link, env: Any) -> None:
    """A ``PixelRenderTransform`` that is switched off writes placeholders, not to be filmed."""
    for tape in link.recorder.tapes:
        if isinstance(tape, ClipTape):
            switches = [
                each.state
                for each in envs.chain(env)
                if isinstance(each, PixelRenderTransform)
                if as_key(each.out_keys[0]) in tape.options.conversions
            ]
            if switches:
                tape.has_pictures = partial(_are_on, switches)


def _are_on(switches: Sequence[RenderState]) -> bool:
    return all(switch.enabled for switch in switches)


class VideoRecorder(RecorderTransform):
    """A transform that records an env's pixels, or renders it, into one clip per episode.

    A step only copies the frame, and waits only if the buffer is full. A clip is delivered on
    reset, on ``dump()``, on close and at exit.

    Args:
        logger: one of recordkit's, or any object with ``log_video(name, video, step)``. With None,
            the frames are only kept for ``to_animation``.
        tag: the clips' name.
        in_keys: the cameras. By default ``"pixels"``, or ``env.render()`` if there is no such key.
        skip: keep every ``skip``-th frame, and the first and last.
        center_crop: the side of a square to cut from the middle.
        make_grid: whether sub-envs share one clip or each have their own. By default they share
            one, unless ``when``, ``keep`` or ``lookback`` chooses among their episodes.
        out_keys: keys to which the frames are also written, unchanged.
        fps: the clip's frame rate. By default the logger's, or else the env's real speed.
        max_frames: the most frames in a clip. Later ones are left out. With
            ``when=Every.steps(n)``, a clip is a stretch of this many frames, across resets.
        dump_on_done: deliver as soon as the env is done, without waiting for the reset.
        dump_on_reset: if false, a clip goes on across episodes until ``dump()``.
        envs: the indices of the sub-envs to record. By default all.
        when: which episodes to record: an ``Every``, or a function of the episode's number. By
            default all.
        keep: which finished episodes to keep: a ``Keep``, or a function of an ``Outcome``, which
            runs on a background thread.
        lookback: hold this many steps in memory, and save them only when a trigger fires.
        trigger: when it fires, besides on ``trigger()``: ``"nonfinite"`` (the default) on NaN or
            infinity, a function of the step's tensordict where it returns true, and ``"manual"``
            never.
        overlay: True draws the episode, step, reward and return under each picture. A list of keys,
            or an ``Overlay``, adds more.
        global_step: the step to log each clip at: ``"frames"`` for the env's frames before it, a
            function that returns the training step, or ``"latest"`` for the highest that the run
            has logged. By default 0, 1, 2 and so on.
        buffer_bytes: the size of the buffer in which steps wait to be written. When it is full the
            env waits.
        **kwargs: the options below. Any other goes to the ``log_video`` of another library's
            logger.

    Keyword Args:
        codec, crf, preset: an encoder of PyAV's, its quality (lower is better) and its speed. By
            default H.264.
        lossless: store the exact pixels, as RGB H.264, which browsers don't play.
        size: scale the frames to this longer side, or to ``(height, width)``.
        layout: the frames' axes where they are ambiguous, such as ``"CHW"``, or ``"SHW"`` for a
            stack of gray frames.
        value_range: the ``(low, high)`` of values that are in neither [0, 1] nor [0, 255].
        colormap: for one channel: a matplotlib name, rows of RGB, or ``"palette"`` for ids. Like
            ``center_crop``, ``size``, ``layout`` and ``value_range``, it may be a dict by key.
        part_frames: a grid's clip ends after this many frames. By default 1,000.
        max_bytes, on_full: with ``on_full="drop_oldest"``, hold the run's episodes and clips within
            ``max_bytes``.
        start_step: the step to count on from. By default, where this tag has stopped.
        memory_bytes: the budget of all the env's recorders together. By default 2 GiB.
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
        overlay: Overlay | Sequence[Any] | bool | None = None,
        global_step: GlobalStep = None,
        buffer_bytes: int | None = None,
        **kwargs: Any,
    ) -> None:
        sources = [spelled(key) for key in as_keys("pixels" if in_keys is None else in_keys)]
        targets = sources if out_keys is None else [spelled(key) for key in as_keys(out_keys)]
        if len(targets) != len(sources):
            raise InputError(f"out_keys must have one key for each of in_keys, {sources}.")
        settings: dict[str, Any] = dict(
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
        super().__init__(settings, in_keys=sources, out_keys=targets)

    def _setup_for(self, settings: Mapping[str, Any]) -> Setup:
        given = dict(settings)
        return video_setup(given.pop("logger"), given.pop("tag"), given)

    def _bind(self, link: Link, data: Any) -> None:
        super()._bind(link, data)
        follow_switches(link, envs.env_of(self))

    def transform_observation_spec(self, observation_spec: Any) -> Any:
        for source, target in self._copies:
            if source not in observation_spec.keys(True):
                raise InputError(f"out_keys needs the key {source!r}, which the env doesn't have.")
            observation_spec[target] = observation_spec[source].clone()
        return observation_spec

    def forward(self, tensordict: Any) -> Any:
        """Record the frames in ``tensordict``, as from a replay buffer, and return it.

        They are recorded in order, or with ``make_grid`` as one frame.
        """
        keys = as_keys(self._settings["in_keys"], list(map(as_key, tensordict.keys(True, True))))
        found = {key: tensordict.get(key, None) for key in keys}
        if missing := [spelled(key) for key, value in found.items() if value is None]:
            present = list(tensordict.keys(True, True))
            raise InputError(
                f"There is no {missing[0]!r} to record. The keys present are: {present}."
            )
        lead = tuple(tensordict.batch_size)
        first = found[keys[0]]
        if (
            "layout" not in self._settings
            and hasattr(first, "is_cpu")
            and first.ndim - len(lead) > 3
        ):
            lead = tuple(first.shape[:-3])
        frames = TensorDict(found, batch_size=lead)
        link = self._shared.link(None)
        batch = lead if self.make_grid else ()
        if link.batch != batch:
            link.recorder.bind(Source(batch, observation_keys=frozenset(keys)), EnvContext())
            link.batch = batch
        for each in [frames] if self.make_grid or not lead else frames.reshape(-1).unbind(0):
            link.recorder.before_step(Call)
            link.recorder.step(Call(step_call(each.empty(), each, {}).row), Call)
        return self._copy_keys(tensordict)

    def _call(self, next_tensordict: Any) -> Any:
        return self.forward(next_tensordict) if envs.env_of(self) is None else next_tensordict

    def _apply_transform(self, observation: Any) -> Any:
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
        """The current clip, or else the last one, as a matplotlib animation, held in memory.

        An MP4 has to be ended to be read, so later steps go into a new clip.

        Args:
            title: the figure's title.
            interval: the milliseconds between frames.
            repeat_delay: the milliseconds before it plays again.
            clear: discard the current clip instead of delivering it.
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
