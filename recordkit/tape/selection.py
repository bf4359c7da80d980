"""The options that decide what gets recorded, which all recorders share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from recordkit._base.dtypes import Key, as_keys, matches
from recordkit.errors import InputError, whole_number
from recordkit.schedules import Every, Keep
from recordkit.tape.source import RESERVED


@dataclass(frozen=True)
class Outcome:
    """A finished episode, as a ``keep`` function is given it.

    Attributes:
        length: its number of steps.
        total_reward: its return.
        end: ``"terminated"``, ``"truncated"`` or ``"cut"``.
        env: the index of its sub-env.
        number: its place among that sub-env's episodes.
        last: the values of its last step by key, such as ``last["next", "reward"]``.
    """

    length: int
    total_reward: float
    end: str
    env: int
    number: int
    last: dict[str | Key, Any]


When = Every | Callable[[int], bool] | None
KeepRule = Keep | Callable[[Outcome], bool] | None
TriggerFunction = Callable[[Any], Any]
Trigger = Literal["nonfinite", "manual"] | TriggerFunction | None
GlobalStep = Literal["frames", "latest"] | Callable[[], int] | None

# What an error says that each of these options may be.
_CHOICES = {
    "when": "Every.episodes(n), Every.steps(n), Every.seconds(n) or a function of the episode "
    "index",
    "keep": "Keep.best(k), Keep.worst(k) or a function of the finished episode",
    "trigger": "'nonfinite', 'manual' or a function of the step",
    "global_step": "'frames', 'latest' or a function that returns the training step",
}


@dataclass(frozen=True)
class Selection:
    """The options that say what is recorded, and in how much memory.

    ``TensorDictRecorder`` describes each.
    """

    envs: Sequence[int] | None = None
    skip: int = 1
    when: When = None
    max_frames: int | None = None
    keep: KeepRule = None
    lookback: int | None = None
    trigger: Trigger = None
    global_step: GlobalStep = None
    start_step: int | None = None
    buffer_bytes: int | None = None
    memory_bytes: int | None = None
    # The entries of the env's info that are wanted.
    info_keys: tuple[Key, ...] = ()
    # A function of the step count that starts a recording, as Gymnasium's wrapper takes.
    step_trigger: Callable[[int], bool] | None = None
    # Set by a recorder that cannot know where episodes begin, so that seconds start stretches too.
    prefers_stretches: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "envs", _checked_envs(self.envs))
        object.__setattr__(self, "info_keys", as_info_keys(self.info_keys))
        whole_number("skip", self.skip)
        for name in ("max_frames", "lookback", "buffer_bytes", "memory_bytes"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        _expect("when", self.when, isinstance(self.when, Every) and self.when.kind != "counter")
        _expect("keep", self.keep, isinstance(self.keep, Keep))
        _expect("trigger", self.trigger, self.trigger in ("nonfinite", "manual"))
        _expect("global_step", self.global_step, self.global_step in ("frames", "latest"))
        if self.start_step is not None:
            object.__setattr__(self, "start_step", whole_number("start_step", self.start_step, 0))
            if self.asks_step:
                raise InputError(
                    "start_step is where the count of frames begins. Drop global_step."
                )
        if self.trigger is not None and self.lookback is None:
            raise InputError("trigger needs lookback, the number of steps to save when it fires.")
        if self.lookback and (self.keep or self.max_frames or self.step_trigger):
            raise InputError(
                "lookback saves the steps before a trigger, so it cannot be combined with keep, "
                "max_frames or step_trigger. Use a second recorder for those."
            )
        if self.keep and self.in_stretches:
            raise InputError(
                "keep judges whole episodes, but these options record a fixed number of steps. "
                "Drop max_frames, or use when=Every.episodes(n)."
            )

    def is_info(self, key: Key) -> bool:
        """Whether a step's key holds one of ``info_keys``."""
        names = [name for entry in self.info_keys for name in info_spellings(entry)]
        return key[0] == "next" and matches(key, names)

    @property
    def asks_step(self) -> bool:
        """Whether the training step comes from outside, and is no count of this env's frames."""
        return callable(self.global_step) or self.global_step == "latest"

    @property
    def in_stretches(self) -> bool:
        """Whether stretches of steps are recorded, across resets, instead of episodes."""
        by_steps = isinstance(self.when, Every) and self.when.kind == "steps"
        by_steps |= self.prefers_stretches
        return self.max_frames is not None and (by_steps or self.step_trigger is not None)

    @property
    def by_episode(self) -> bool:
        """Whether one lane may be recorded while another is not."""
        scheduled = self.when is not None and not self.in_stretches
        return scheduled or self.keep is not None or self.lookback is not None

    @property
    def is_thinned(self) -> bool:
        """Whether a step may be stored without the one before it."""
        return self.skip > 1 or self.lookback is not None

    @property
    def watches_numbers(self) -> bool:
        """Whether a NaN or an infinity fires the flight recorder."""
        return self.lookback is not None and self.trigger in (None, "nonfinite")


def as_info_keys(keys: object) -> tuple[Key, ...]:
    """Read an option that names entries of an info. They come and go, so a tuple lists several."""
    return as_keys(list(keys) if isinstance(keys, tuple) else keys)


def info_spellings(entry: Key) -> tuple[Key, ...]:
    """Return the keys that an info's entry may have: its name, prefixed if that is taken."""
    prefixed = (f"info_{entry[0]}", *entry[1:])
    return (prefixed,) if entry[0] in RESERVED else (entry, prefixed)


def _expect(name: str, value: object, is_known: bool) -> None:
    if not (value is None or is_known or callable(value)):
        raise InputError(f"{name} must be {_CHOICES[name]}; got {value!r}.")


def _checked_envs(envs: object) -> tuple[int, ...] | None:
    if envs is None:
        return None
    listed = envs.tolist() if hasattr(envs, "tolist") else envs
    listed = listed if isinstance(listed, Sequence) else [listed]
    picked = tuple(whole_number("Each index in envs", index, least=0) for index in listed)
    if not picked or len(set(picked)) < len(picked):
        raise InputError(f"envs must list one or more different sub-envs, got {envs!r}.")
    return picked
