"""One episode of a recording."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base.dtypes import Array, Key, as_key, key_name, key_names, spelled
from recordkit.errors import FormatError, require
from recordkit.pictures.clip import DEFAULT_FPS
from recordkit.pictures.encoder import Frame
from recordkit.reading import cameras, meanings
from recordkit.reading.blocks import step_bytes
from recordkit.reading.cameras import Camera, OverlayOption
from recordkit.reading.declared import declared_dtypes
from recordkit.reading.meanings import KeyMeanings
from recordkit.reading.query import first_steps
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

_PIECE_BYTES = 16 << 20


class Episode:
    """The stored steps of one episode, with the keys that ``env.rollout()`` would have.

    ``episode["next", "observation"]``, or ``episode["next/observation"]``, is a read-only view of
    the file. ``episode["observation"]`` is put together from the first observation and the next
    ones, so it is a copy. A key that only some steps have comes as a masked array. One whose
    dtype or shape changes comes in a dtype that holds every value, or else as an object array of
    each step's own array.
    """

    def __init__(self, shard: Shard, index: int) -> None:
        self._shard = shard
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        self._follow()
        return type(self), (self._shard, self._index)

    @property
    def _places(self) -> Places:
        return Places.within(self._shard, np.array([self._index]))

    def _follow(self) -> None:
        """If it was spared when its shard was dropped, it is in a copy of that shard."""
        if not self._shard.exists():
            places = followed(self._places)
            vars(self).clear()
            self._shard, self._index = places.shards[places.shard[0]], int(places.row[0])

    def _follow_if_spared(self) -> None:
        """The same, for what may still be known of an episode that was dropped."""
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

    # What is known of it as a whole.

    @property
    def id(self) -> str:
        """Unique across processes and reruns, and the same in an exported recording."""
        return f"{self._shard.id_stem}-{self._shard.id_numbers(self._index)}"

    @property
    def path(self) -> Path:
        """The folder of its recording."""
        return self._shard.path.parent

    @property
    def length(self) -> int:
        """The steps that the episode had, whether or not all are stored."""
        return int(self._shard.outcomes["length"][self._index])

    @property
    def total_reward(self) -> float:
        """The sum of all rewards, over all agents."""
        return float(self._shard.outcomes["total_reward"][self._index])

    @property
    def end(self) -> str:
        """``"terminated"``, ``"truncated"``, ``"cut"`` by a reset or close, or ``"open"``."""
        return fmt.ENDINGS[int(self._shard.outcomes["end"][self._index])]

    @property
    def env(self) -> int:
        """The index of its sub-env."""
        return int(self._start["env"])

    @property
    def number(self) -> int:
        """How many episodes its sub-env had before it, in that run."""
        return int(self._start["number"])

    @property
    def start_time(self) -> float:
        """When its first step was taken, in seconds since the Unix epoch."""
        return float(self._start["time"])

    @property
    def global_step(self) -> int:
        """The training step at which it began, which counts the frames of all its tag's writers."""
        return int(self._start["global_step"])

    @property
    def env_step(self) -> int:
        """How many steps its env had taken when it began, which is how clips count."""
        return int(self._start["env_step"])

    @property
    def from_reset(self) -> bool:
        """False if recording began in mid-episode, so that length and return count from there."""
        return bool(self._start["whole"])

    @property
    @repeated_after_drops
    def seed(self) -> int | None:
        """The seed given to its reset, or to a ``GymEnv``'s ``set_seed`` just before, if any."""
        self._follow()
        start = self._stored_start() if self.from_reset else {}
        return start.get("seed", start.get("set_seed"))

    @property
    def reset_options(self) -> dict[str, Any] | None:
        """The options given to its reset, if any. A ``ValueError`` names one that was not kept."""
        from recordkit.replay import plain

        encoded = self._stored_start().get("options") if self.from_reset else None
        options: dict[str, Any] | None = plain.decode(encoded)
        return options

    def _stored_start(self) -> dict[str, Any]:
        """How the latest reset of its env began. Empty if that was not stored."""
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
        """The process that recorded it."""
        return str(self.provenance.get("worker", ""))

    @property
    def writer(self) -> int | None:
        """Its recorder's number among those of its tag, from 0, in the order that they joined.

        With ``env`` it tells the envs of a run apart. It is None for an episode that was recorded
        outside a run, or by a release that did not number recorders.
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
        """The rate at which it is shown, which takes a default where its own is not known."""
        return float(self.provenance.get("fps") or DEFAULT_FPS) / (self.provenance.get("skip") or 1)

    @property
    def thinned(self) -> bool:
        """Whether some steps are not stored, because of ``skip`` or ``lookback``."""
        return self.stored_steps < self.length

    @property
    def reason(self) -> str | None:
        """Why a flight recorder saved it."""
        reason = self._at_end().get(fmt.REASON)
        return None if reason is None else str(reason)

    @property
    def returns(self) -> dict[str | Key, Array]:
        """The sum of each reward key, with its own shape: one entry per agent, if it has agents."""
        sums = {key: value for key, value in self._at_end().items() if key in self.reward_keys}
        if self.end == "open":
            sums = {key: self._reward_values(key).sum(0) for key in self.reward_keys}
        # An agent that took no part has no return, though others of the recording may have.
        can_tell = not self.thinned and len(sums) > 1
        absent = {key for key in sums if can_tell and ("steps", key) in self._shard.columns}
        absent -= set(self.schema) if absent else set()
        return {spelled(key[1:]): value for key, value in sums.items() if key not in absent}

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
        """Its labels as they are now, whichever process set them."""
        self._follow_if_spared()
        return self._shard.labels.of(self._index)

    @repeated_after_drops
    def label(self, /, **labels: Label | None) -> None:
        """Set labels, each to text, a number or a bool. None removes one."""
        self._follow()
        self._shard.labels.add([self._index], checked_labels(labels))

    # Its keys.

    @functools.cached_property
    @repeated_after_drops
    def schema(self) -> dict[Key, KeyInfo]:
        """The shape, dtype and encoding of each key that it has. Every key is a tuple."""
        steps = self._steps(slice(None))
        keys = (k for k in self._shard.schema if steps.present(k).any() or self.lacks_terminal(k))
        return {key: self._info(key) for key in keys}

    @functools.cached_property
    def _infos(self) -> dict[Key, KeyInfo]:
        return {}

    def _info(self, key: Key) -> KeyInfo:
        """Describe the one array that holds the key's values at all its steps."""
        if key not in self._shard.changing_keys:
            return self._shard.whole_schema[key]
        if key not in self._infos:
            info = self._steps(slice(None)).info(key)
            self._infos[key] = info
        return self._infos[key]

    @functools.cached_property
    def _declared_dtypes(self) -> dict[Key, np.dtype[Any]]:
        """The dtypes that its tensordicts have in place of the stored ones."""
        schema = self.schema
        return declared_dtypes([self._shard], lambda: StepIndex(self._places), schema, schema)

    def keys(self) -> list[str | Key]:
        """Its keys, as tensordict spells them."""
        return [spelled(key) for key in self.schema]

    def __contains__(self, key: Any) -> bool:
        return self._key(key) in self.schema

    def _key(self, key: Any) -> Key:
        return meanings.find_key(key, self._shard.schema)

    @functools.cached_property
    def _meanings(self) -> KeyMeanings:
        """What its keys mean. Every reader asks this, and none decides for itself."""
        return self._meanings_of(self.schema)

    def _meanings_of(self, schema: Mapping[Key, KeyInfo]) -> KeyMeanings:
        """What its header says of the keys of a schema, which may be that of many episodes."""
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

    def names(self, key: Any) -> list[str] | None:
        """The names of a key's last axis or of its discrete values, if it has any."""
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
        """The reward of each stored step, over all agents."""
        if not (keys := self.reward_keys):
            return np.diff(self.running_return, prepend=0)
        sums = [self._reward_values(key).reshape(self.stored_steps, -1).sum(1) for key in keys]
        return np.asarray(np.sum(sums, 0))

    def _reward_values(self, key: Key) -> Array:
        """A reward key as float64, with 0 where it is missing. If it varies, each step's sum."""
        values = np.ma.filled(self[key], 0)
        if self._info(key).varies:
            is_number = [isinstance(value, np.ndarray) for value in values]
            values = np.where(is_number, values, 0)
            return np.array([np.sum(value, dtype=np.float64) for value in values])
        return np.asarray(values, np.float64)

    @property
    @repeated_after_drops
    def running_return(self) -> Array:
        """The return after each stored step, with that of any steps between."""
        return self._steps(slice(None)).field("total_reward")

    @repeated_after_drops
    def present(self, key: Any) -> Array:
        """For each stored step, whether it has the key."""
        return self._steps(slice(None)).present(self._key(key))

    @repeated_after_drops
    def lacks_terminal(self, key: Any) -> bool:
        """Whether the key is an observation that is missing at the episode's end only."""
        is_lacking = self._steps(slice(-1, None)).lacks_terminal(self._key(key)).any()
        return bool(is_lacking and self.present(key)[:-1].all())

    def __getitem__(self, key: Any) -> Array:
        return self._read(key, slice(None))

    def read(self, key: Any, index: int | slice) -> Any:
        """``episode[key][index]``, without reading or decompressing the other steps.

        The value of one step has the dtype and shape that it came in, whatever the others have.
        """
        if isinstance(index, slice):
            return self._read(key, index)
        position = range(self.stored_steps)[index]
        return self._read(key, slice(position, position + 1), as_stored=True)[0]

    @repeated_after_drops
    def _read(
        self, key: Any, index: slice, *, writable: bool = False, as_stored: bool = False
    ) -> Array:
        steps, found = self._steps(index), self._key(key)
        if not steps.present(found).any() and found not in self.schema:
            present = ", ".join(key_names(self.schema).values())
            name = key_name(as_key(key))
            raise KeyError(f"This episode has no {name!r}. Its keys are: {present}.")
        return steps.view(found, steps.info(found) if as_stored else self._info(found), writable)

    def pieces(self) -> list[slice]:
        """Its stored steps, in slices for ``read`` that are small enough to hold in memory."""
        schema = self._shard.schema
        size = max(_PIECE_BYTES // (step_bytes([self._shard], schema, schema) + 1), 1)
        return [slice(start, start + size) for start in range(0, self.stored_steps, size)]

    @repeated_after_drops
    def first_step(self, condition: str) -> int | None:
        """The first step at which a condition holds, such as ``"next/observation[2] > 0.2"``."""
        self._follow()
        step = first_steps(self._places, condition)[0]
        return None if np.isnan(step) else int(step)

    @repeated_after_drops
    def tensordict(self) -> TensorDictBase:
        """What ``env.rollout()`` returned for this episode. Writing to it leaves the file alone.

        A missing terminal observation is NaN (0 for integers), and ``("present", *key)`` false.
        A key has the dtype that the env declared for it, where that only rounds its values.
        """
        from recordkit.reading.tensordicts import to_tensordict

        may_lack = self.provenance.get("may_lack_terminal")
        outputs = filter(self._shard.is_observed_output, self.schema)
        marked = [key for key in outputs if may_lack or self.lacks_terminal(key)]
        return to_tensordict(self, slice(None), marked=marked)

    # Its pictures, and running it again.

    def cameras(self) -> list[Camera]:
        """Its observed pictures, the clips that show it, then other pictures. Nothing is drawn."""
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
        """The camera of this name, or the first. With no stored pictures, one that draws them.

        Args:
            name: of a stored camera, or the name or number of one of MuJoCo's to draw with.
            make_env: a function that makes the env, if the recording cannot say how.
            state: the ``(get, set)`` that the episode was recorded with, if any.
            size: (height, width), or one number for both. It asks for drawn pictures.
            progress: called with the pictures drawn and their total, in place of a progress bar.
        """
        from recordkit.replay.drawn import Drawing

        return Drawing(name, make_env, state, size, is_brief=True).camera(self, progress)

    def frames(
        self, camera: str | None = None, overlay: OverlayOption = None, **options: Any
    ) -> Iterator[Frame]:
        """Its pictures, as uint8 ``[H, W, 3]``. They are drawn now if none are stored.

        ``camera`` is a camera's name, and ``options`` are the other arguments of
        ``Episode.camera``. ``overlay`` adds a caption: True, a list of keys to print, or an
        ``Overlay``.
        """
        return self.camera(camera, **options).frames(overlay)

    def to_moviepy(
        self, camera: str | None = None, overlay: OverlayOption = None, **options: Any
    ) -> Any:
        """A moviepy clip of ``frames(camera, overlay, **options)``, held in memory."""
        chosen = self.camera(camera, **options)
        copies = [frame.copy() for frame in chosen.frames(overlay)]
        module = require("moviepy.video.io.ImageSequenceClip", "moviepy")
        return module.ImageSequenceClip(copies, fps=chosen.fps)

    def restore(self, env: Any, step: int = 0, *, state: State | None = None) -> Any:
        """Put a live env where the episode was, and return its observation there.

        Args:
            env: an env like the recorded one. TorchRL's gives a tensordict, and a dm_env a
                ``TimeStep``.
            step: the step that comes next. A negative one counts from the end.
            state: the ``(get, set)`` that the episode was recorded with, if any.
        """
        from recordkit.replay.player import restore

        return restore(self, env, step, state)

    def _repr_html_(self) -> str:
        from recordkit.reading.notebook import player

        return player(self)
