"""One episode of a recording."""

from __future__ import annotations

import base64
import functools
import html
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base.dtypes import Array, Key, KeySpelling, as_key, key_name, key_names, spelled
from recordkit.errors import FormatError, ReplayError, require
from recordkit.pictures.clip import DEFAULT_FPS, write_clip
from recordkit.pictures.encoder import Encoding, Frame
from recordkit.reading import cameras, meanings
from recordkit.reading.blocks import block_steps
from recordkit.reading.cameras import Camera, OverlayOption
from recordkit.reading.declared import declared_dtypes
from recordkit.reading.meanings import KeyMeanings
from recordkit.reading.query import evaluate
from recordkit.reading.query.names import seed_of
from recordkit.reading.refreshing import followed
from recordkit.store import format as fmt
from recordkit.store.dropped import repeated_after_drops
from recordkit.store.format import KeyInfo
from recordkit.store.index import Places, StepIndex
from recordkit.store.labels import Label, checked_labels
from recordkit.store.shard import Shard
from recordkit.store.steps import Steps

if TYPE_CHECKING:
    from tensordict import TensorDictBase

    from recordkit.replay.drawn import MakeEnv, OnProgress, Size
    from recordkit.replay.poses import State

_NOTEBOOK_FRAMES = 3000


class Episode:
    """One recorded episode, with the keys that TorchRL's ``env.rollout()`` would have.

    ``episode[key]`` is an array with a row for each stored step. For a key under "next", such as
    ``episode["next", "observation"]`` or ``episode["next/observation"]``, that is a read-only view
    of the file. ``episode["observation"]`` is put together from the first observation and the next
    ones, so it is a copy.

    A key that only some steps have comes as a masked array. A key whose dtype or shape changes
    comes in a dtype that holds every value, or else as an object array of each step's own array.
    """

    def __init__(self, shard: Shard, index: int) -> None:
        self._shard = shard
        self._index = index

    def __reduce__(self) -> tuple[object, ...]:
        self._follow()
        return type(self), (self._shard, self._index)

    @property
    def _places(self) -> Places:
        return Places.within(self._shard, np.array([self._index]))

    def _follow(self) -> None:
        """Move to the shard's copy if the shard was dropped. Raise if the episode went too."""
        if not self._shard.exists():
            places = followed(self._places)
            vars(self).clear()
            self._shard, self._index = places.shards[places.shard[0]], int(places.row[0])

    def _follow_if_spared(self) -> None:
        """Like ``_follow``, but a dropped episode stays put, since some of it is in memory."""
        with suppress(FormatError):
            self._follow()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Episode):
            return NotImplemented
        return (self.id, self.path) == (other.id, other.path)

    def __hash__(self) -> int:
        return hash((self.id, self.path))

    def __repr__(self) -> str:
        return (
            f"Episode(id={self.id!r}, env={self.env}, length={self.length}, "
            f"total_reward={self.total_reward:.6g}, end={self.end!r})"
        )

    # The episode as a whole.

    @property
    def id(self) -> str:
        """An id that is unique across processes and reruns, and is kept by an export."""
        return f"{self._shard.id_stem}-{self._shard.id_numbers(self._index)}"

    @property
    def path(self) -> Path:
        """The folder of the recording that has the episode."""
        return self._shard.path.parent

    @property
    def length(self) -> int:
        """The number of steps that the episode had, whether or not all are stored."""
        return int(self._shard.outcomes["length"][self._index])

    @property
    def total_reward(self) -> float:
        """The sum of all rewards, over all agents."""
        return float(self._shard.outcomes["total_reward"][self._index])

    @property
    def end(self) -> str:
        """How it ended: ``"terminated"``, ``"truncated"``, ``"cut"`` or ``"open"``.

        ``"cut"`` means that a reset or close interrupted it, and ``"open"`` that no end is stored.
        """
        return fmt.ENDINGS[int(self._shard.outcomes["end"][self._index])]

    @property
    def env(self) -> int:
        """The index of the sub-env that ran the episode."""
        return int(self._start["env"])

    @property
    def number(self) -> int:
        """How many episodes the same sub-env ran before this one, in that run."""
        return int(self._start["number"])

    @property
    def start_time(self) -> float:
        """When its first step was taken, in seconds since the Unix epoch."""
        return float(self._start["time"])

    @property
    def global_step(self) -> int:
        """The training step at which it began, counted over all the recorders of its tag."""
        return int(self._start["global_step"])

    @property
    def env_step(self) -> int:
        """How many steps its env had taken when it began. Clips are matched to it by this."""
        return int(self._start["env_step"])

    @property
    def from_reset(self) -> bool:
        """Whether recording began at the episode's reset.

        If not, ``length`` and ``total_reward`` count from where recording began.
        """
        return bool(self._start["whole"])

    @property
    @repeated_after_drops
    def seed(self) -> int | None:
        """The seed given to its reset, or to a ``GymEnv``'s ``set_seed`` just before, if any."""
        self._follow()
        return seed_of(self._stored_start()) if self.from_reset else None

    @property
    def reset_options(self) -> dict[str, Any] | None:
        """The ``options`` that its reset was given, or None.

        Raises a ``ValueError`` that names an option which could not be stored.
        """
        from recordkit.replay import plain

        encoded = self._stored_start().get("options") if self.from_reset else None
        options: dict[str, Any] | None = plain.decode(encoded)
        return options

    def _stored_start(self) -> dict[str, Any]:
        """The seed or random state, and options, of the env's latest reset. Empty if unknown."""
        self._follow_if_spared()
        shard, rows = self._shard, np.array([self._index])
        column = shard.columns.get(("starts", fmt.START))
        if column is None or not shard.present(column, rows)[0]:
            return {}
        start = shard.read(column, rows)[0]
        if not isinstance(start, dict) or not isinstance(start.get("seed", 0), int):
            raise shard.damaged(column.data_file, "an episode's start is malformed")
        return start

    @property
    def provenance(self) -> dict[str, Any]:
        """The env's name and specs, library versions, the worker, and the user's ``metadata``."""
        return self._shard.header

    @property
    def worker(self) -> str:
        """The name of the process that recorded the episode."""
        return str(self.provenance.get("worker", ""))

    @property
    def writer(self) -> int | None:
        """The number of its recorder among those of its tag, from 0, in order of joining.

        Together, ``writer`` and ``env`` tell the envs of a run apart. It is None for an episode
        that was recorded outside a run, or by a release that did not number recorders.
        """
        return meanings.writer_of(self.provenance)

    @property
    def rank(self) -> int:
        """The ``torch.distributed`` rank of the process that recorded it, or else 0."""
        return meanings.rank_of(self.provenance)

    @property
    def fps(self) -> float | None:
        """Its stored steps per second of the env's time, or None if that is not known."""
        return self._playing_fps if self.provenance.get("fps") else None

    @property
    def _playing_fps(self) -> float:
        """The frame rate at which to play it, with a default if the env's rate is unknown."""
        return float(self.provenance.get("fps") or DEFAULT_FPS) / (self.provenance.get("skip") or 1)

    @property
    def thinned(self) -> bool:
        """Whether some steps are not stored, because of ``skip`` or ``lookback``."""
        return self.stored_steps < self.length

    @property
    def reason(self) -> str | None:
        """The reason for which a flight recorder saved the episode, or None."""
        reason = self._at_end().get(fmt.REASON)
        return None if reason is None else str(reason)

    @property
    def returns(self) -> dict[str | Key, Array]:
        """The sum of each reward key, with its own shape: one entry per agent, if it has agents."""
        sums = {key: value for key, value in self._at_end().items() if key in self.reward_keys}
        if self.end == "open":
            sums = {key: self._reward_values(key).sum(0) for key in self.reward_keys}
        # An agent that took no part has no return, though others of the recording may have.
        if not self.thinned and len(sums) > 1:
            stored = [key for key in sums if ("steps", key) in self._shard.columns]
            absent = {key for key in stored if key not in self.schema}
            sums = {key: value for key, value in sums.items() if key not in absent}
        return {spelled(key[1:]): value for key, value in sums.items()}

    @property
    def _start(self) -> Any:
        return self._shard.table("starts")[self._index]

    @repeated_after_drops
    def _at_end(self) -> dict[Key, Any]:
        self._follow_if_spared()
        shard, row = self._shard, int(self._shard.end_rows[self._index])
        return shard.values_at("ends", row) if row >= 0 else {}

    @property
    @repeated_after_drops
    def labels(self) -> dict[str, Label]:
        """The episode's current labels by name, including those that other processes set."""
        self._follow_if_spared()
        return self._shard.labels.of(self._index)

    @repeated_after_drops
    def label(self, /, **labels: Label | None) -> None:
        """Set labels by keyword, each to text, a number or a bool. None removes a label."""
        self._follow()
        self._shard.labels.add([self._index], checked_labels(labels))

    # Its keys.

    @functools.cached_property
    @repeated_after_drops
    def schema(self) -> dict[Key, KeyInfo]:
        """The shape, dtype and encoding of each of the episode's keys, which are tuples."""
        steps = self._steps(slice(None))
        keys = (k for k in self._shard.schema if steps.present(k).any() or self.lacks_terminal(k))
        return {key: steps.info(key) for key in keys}

    @functools.cached_property
    def _declared_dtypes(self) -> dict[Key, np.dtype[Any]]:
        """The declared dtype of each key that is cast to it in a tensordict."""
        schema = self.schema
        return declared_dtypes([self._shard], lambda: StepIndex(self._places), schema, schema)

    def keys(self) -> list[str | Key]:
        """The episode's keys as tensordict spells them: text, or a tuple for a nested key."""
        return [spelled(key) for key in self.schema]

    def __contains__(self, key: KeySpelling) -> bool:
        return self._key(key) in self.schema

    def _key(self, key: KeySpelling) -> Key:
        return meanings.find_key(key, self._shard.schema)

    @functools.cached_property
    def _meanings(self) -> KeyMeanings:
        """The roles of its keys. Every reader asks here, and none decides for itself."""
        return self._meanings_of(self.schema)

    def _meanings_of(self, schema: Mapping[Key, KeyInfo]) -> KeyMeanings:
        """The roles that its header gives the keys of a schema, such as a whole recording's."""
        forms = {key: (info.shape, info.dtype) for key, info in schema.items()}
        return KeyMeanings.from_header(self.provenance, forms, self._shard.groups)

    @property
    def reward_keys(self) -> list[Key]:
        """The keys that hold its rewards, such as ``("next", "reward")``."""
        return list(self._meanings.rewards)

    @property
    def action_keys(self) -> list[Key]:
        """The keys that hold its actions, such as ``("action",)``."""
        return list(self._meanings.actions)

    def names(self, key: KeySpelling) -> list[str] | None:
        """The names of a key's dimensions (its last axis) or of its discrete values, or None."""
        return meanings.names_of(self._key(key), self.provenance)

    def _group_shape(self, group: Key) -> tuple[int, ...]:
        """The batch axes of a nested tensordict, such as one for the agents."""
        groups = self._shard.groups
        return tuple((groups.get(group) or groups.get(("next", *group), {})).get("shape", ()))

    # Its steps.

    @functools.cached_property
    @repeated_after_drops
    def _rows(self) -> Array:
        self._follow_if_spared()
        return self._shard.rows_of(self._index)

    def _steps(self, index: slice) -> Steps:
        self._follow()
        rows, wanted = self._rows, np.arange(*index.indices(len(self._rows)))
        return Steps(self._shard, rows[wanted], lambda: np.where(wanted, rows[wanted - 1], -1))

    @property
    def stored_steps(self) -> int:
        """How many of its steps are stored, which is the length of each key's array."""
        return len(self._rows)

    @property
    @repeated_after_drops
    def steps(self) -> Array:
        """The number of each stored step within the episode, from 0."""
        return self._steps(slice(None)).numbers

    @property
    def rewards(self) -> Array:
        """The reward of each stored step, summed over all agents."""
        if not (keys := self.reward_keys):
            return np.diff(self.running_return, prepend=0)
        sums = [self._reward_values(key).reshape(self.stored_steps, -1).sum(1) for key in keys]
        return np.asarray(np.sum(sums, 0))

    def _reward_values(self, key: Key) -> Array:
        """A reward key as float64, with 0 where missing. If its shape varies, step sums."""
        values = np.ma.filled(self[key], 0)
        if self.schema[key].varies:
            is_number = [isinstance(value, np.ndarray) for value in values]
            values = np.where(is_number, values, 0)
            return np.array([np.sum(value, dtype=np.float64) for value in values])
        return np.asarray(values, np.float64)

    @property
    @repeated_after_drops
    def running_return(self) -> Array:
        """The return so far after each stored step. It includes steps that are not stored."""
        return self._steps(slice(None)).field("total_reward")

    @repeated_after_drops
    def present(self, key: KeySpelling) -> Array:
        """A bool for each stored step, which says whether the step has a value for ``key``."""
        return self._steps(slice(None)).present(self._key(key))

    @repeated_after_drops
    def lacks_terminal(self, key: KeySpelling) -> bool:
        """Whether the key is an observation that is missing at the episode's end only."""
        is_lacking = self._steps(slice(-1, None)).lacks_terminal(self._key(key)).any()
        return bool(is_lacking and self.present(key)[:-1].all())

    def __getitem__(self, key: KeySpelling) -> Array:
        return self._read(key, slice(None))

    def read(self, key: KeySpelling, index: int | slice) -> Any:
        """Return ``episode[key][index]``, without reading or decompressing the other steps.

        With an integer ``index``, the value has the dtype and shape that it had at that step, even
        if other steps differ.
        """
        if isinstance(index, slice):
            return self._read(key, index)
        position = range(self.stored_steps)[index]
        return self._read(key, slice(position, position + 1), as_stored=True)[0]

    @repeated_after_drops
    def _read(
        self, key: KeySpelling, index: slice, *, writable: bool = False, as_stored: bool = False
    ) -> Array:
        steps, exact = self._steps(index), self._key(key)
        if not steps.present(exact).any() and exact not in self.schema:
            present = ", ".join(key_names(self.schema).values())
            name = key_name(as_key(key))
            raise KeyError(f"This episode has no {name!r}. Its keys are: {present}.")
        # A key that changes its form is read in the one form that holds all the episode's steps.
        is_widened = exact in steps.shard.changing_keys and not as_stored
        return steps.view(exact, self.schema[exact] if is_widened else steps.info(exact), writable)

    def pieces(self) -> list[slice]:
        """Split the stored steps into slices for ``read`` that each fit easily in memory."""
        schema = self._shard.schema
        size = block_steps(self._places, schema, schema)
        return [slice(start, start + size) for start in range(0, self.stored_steps, size)]

    @repeated_after_drops
    def first_step(self, condition: str) -> int | None:
        """The first step at which the query ``condition`` holds, or None if it never does.

        An example is ``"next/observation[2] > 0.2"``.
        """
        self._follow()
        step = evaluate(self._places, condition, inside="first_step")[0]
        return None if np.isnan(step) else int(step)

    @repeated_after_drops
    def tensordict(self) -> TensorDictBase:
        """The episode as ``env.rollout()`` returned it. Writing to it leaves the file alone.

        A missing terminal observation is NaN (0 for integers), with ``("present", *key)`` false. A
        key is cast to the dtype that the env declared for it, if that only rounds its values.
        """
        from recordkit.reading.tensordicts import to_tensordict

        may_lack = self.provenance.get("may_lack_terminal")
        outputs = filter(self._shard.is_observed_output, self.schema)
        marked = [key for key in outputs if may_lack or self.lacks_terminal(key)]
        return to_tensordict(self, slice(None), marked=marked)

    # Its pictures, and running it again.

    def cameras(self) -> list[Camera]:
        """The stored cameras: observed pictures, clips, then other pictures. None is drawn."""
        return cameras.find(self, cameras.positions_in_steps(self))

    def camera(
        self,
        name: str | None = None,
        *,
        make_env: MakeEnv | None = None,
        state: State | None = None,
        size: Size | None = None,
        progress: OnProgress | None = None,
    ) -> Camera:
        """The camera called ``name``, or else the first. If none is stored, one that draws.

        Args:
            name: a stored camera's name, or the name or number of a MuJoCo camera to draw with.
            make_env: a function that makes the env, if the recording cannot say how.
            state: the ``(get, set)`` that the episode was recorded with, if any.
            size: (height, width), or one number for both. With a size, the pictures are drawn.
            progress: called with the pictures drawn and their total, in place of a progress bar.
        """
        from recordkit.replay.drawn import Drawing

        return Drawing(name, make_env, state, size, shares_process=True).camera(self, progress)

    def frames(
        self, camera: str | None = None, overlay: OverlayOption = None, **options: Any
    ) -> Iterator[Frame]:
        """Yield the episode's pictures, as uint8 ``[H, W, 3]``. If none is stored, draw them.

        ``camera`` is a camera's name, and ``options`` are the other arguments of
        ``Episode.camera``. ``overlay`` adds a caption: True, a list of keys to print, or an
        ``Overlay``.
        """
        return self.camera(camera, **options).frames(overlay)

    def to_moviepy(
        self, camera: str | None = None, overlay: OverlayOption = None, **options: Any
    ) -> Any:
        """A moviepy clip of ``frames(camera, overlay, **options)``, held in memory."""
        source = self.camera(camera, **options)
        copies = [frame.copy() for frame in source.frames(overlay)]
        module = require("moviepy.video.io.ImageSequenceClip", "moviepy")
        return module.ImageSequenceClip(copies, fps=source.fps)

    def restore(self, env: Any, step: int = 0, *, state: State | None = None) -> Any:
        """Put a live env in the episode's state at ``step``, and return the observation.

        Args:
            env: an env like the recorded one. TorchRL's gives a tensordict, and a dm_env a
                ``TimeStep``.
            step: the step that comes next. A negative one counts from the end.
            state: the ``(get, set)`` that the episode was recorded with, if any.
        """
        from recordkit.replay.player import restore

        return restore(self, env, step, state)

    def _repr_html_(self) -> str:
        """A notebook shows the episode as a clip, or says why it has no pictures."""
        text = f"<code>{html.escape(repr(self))}</code>"
        try:
            camera = self.camera()
            frames = itertools.islice(camera.frames(overlay=True), _NOTEBOOK_FRAMES)
            with tempfile.TemporaryDirectory() as folder:
                clip = write_clip(Path(folder, "clip.mp4"), frames, camera.fps, Encoding())
                encoded = base64.b64encode(clip.path.read_bytes()).decode()
        except ReplayError as error:
            return f"{text}<br>{html.escape(str(error))}"
        text += " (drawn afterwards)" if camera.is_drawn else ""
        if clip.info["frames"] == _NOTEBOOK_FRAMES:
            text += f" (the first {_NOTEBOOK_FRAMES:,} frames)"
        source = f"data:video/mp4;base64,{encoded}"
        return f'<video controls loop muted src="{source}"></video><br>{text}'
