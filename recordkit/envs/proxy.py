"""Stands in for an env of any library, so that its trainer cannot tell the difference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from recordkit.envs.controls import GroupControls
from recordkit.envs.parts import Parts
from recordkit.sinks.group import Group
from recordkit.tape.tape import Tape

_CONTROLS = ("pause", "resume", "trigger", "stats", "dump", "close")


class _Call:
    """A context around a reset or a step, which may raise. ``contextmanager`` is much slower."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is not None:
            self._group.give_up_lead()


class Adapter(GroupControls):
    """The recording side of a ``Proxy``. ``CALLS`` are the env's methods that it takes over."""

    CALLS: Sequence[str] = ("reset", "step")

    def __init__(self, env: Any, parts: Parts) -> None:
        self.env, self.parts = env, parts
        self._group = parts.group()
        self._tape = Tape.of(getattr(env, "unwrapped", env))
        self._call = _Call(self._group)

    def close(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._group.close()
        finally:
            self.env.close(*args, **kwargs)


class Proxy:
    """The env, but for the adapter's calls and the controls.

    It is no wrapper of the library's own, because trainers look at those: Stable-Baselines3 insists
    on the same wrappers for training and evaluation, and rsl_rl assigns to what it wraps. So every
    attribute is read from the env and written to it, and ``isinstance`` answers as for the env.
    """

    def __init__(self, adapter: Adapter) -> None:
        own = {name: getattr(adapter, name) for name in (*adapter.CALLS, *_CONTROLS)}
        vars(self).update(own, _recordkit=adapter)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._recordkit.env.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_recordkit":  # So that a copy is recorded too.
            raise AttributeError(name)
        return getattr(self._recordkit.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._recordkit.env, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._recordkit.env, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._recordkit.env), *vars(self)})

    def __repr__(self) -> str:
        return repr(self._recordkit.env)

    def __str__(self) -> str:
        return str(self._recordkit.env)

    def __enter__(self) -> Proxy:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        adapter = self._recordkit
        return _rebuilt, (type(self), type(adapter), adapter.env, adapter.parts)


class SizedProxy(Proxy):
    """For an env that has a length, as EnvPool's do."""

    def __len__(self) -> int:
        return len(self._recordkit.env)


def proxy_for(adapter: Adapter) -> Any:
    return (SizedProxy if hasattr(adapter.env, "__len__") else Proxy)(adapter)


def _rebuilt(kind: type[Proxy], adapter: type[Adapter], env: Any, parts: Parts) -> Proxy:
    return kind(adapter(env, parts))
