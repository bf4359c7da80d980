"""Stands in for an env of any library, so that its trainer cannot tell the difference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from recordkit.envs.controls import CONTROLS, EnvControls
from recordkit.envs.options import Setup


class Adapter(EnvControls):
    """The recording side of a ``Proxy``. ``CALLS`` are the env's methods that it takes over."""

    CALLS: Sequence[str] = ("reset", "step")

    def __init__(self, env: Any, setup: Setup) -> None:
        self.env, self.setup = env, setup

    def shown_class(self) -> type:
        """The class that ``isinstance`` takes the recorded env for."""
        return self.env.__class__  # type: ignore[no-any-return]

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A context around a reset or a step, which may raise."""
        try:
            yield
        except BaseException:
            self._recorder.has_raised = True
            raise

    def close(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._close_recorder()
        finally:
            self.env.close(*args, **kwargs)


class StandIn:
    """The ``env`` of a holder, but for the attributes in ``own``.

    It is no wrapper of the library's own, because trainers look at those: Stable-Baselines3 insists
    on the same wrappers for training and evaluation, and rsl_rl assigns to what it wraps. So every
    attribute is read from the env and written to it, and ``isinstance`` answers as for the env.
    """

    def __init__(self, holder: Any, **own: Any) -> None:
        vars(self).update(own, _recordkit=holder)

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

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._recordkit.env.__reduce_ex__(protocol)


class Proxy(StandIn):
    """The env, but for the adapter's calls and the controls."""

    def __init__(self, adapter: Adapter) -> None:
        names = (*adapter.CALLS, *CONTROLS, "close")
        super().__init__(adapter, **{name: getattr(adapter, name) for name in names})
        adapter._recorder.close_when_dropped(adapter)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._recordkit.shown_class()  # type: ignore[no-any-return]

    def __enter__(self) -> Proxy:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        adapter = self._recordkit
        is_paused = adapter._recorder.is_paused
        return _rebuilt, (type(self), type(adapter), adapter.env, adapter.setup, is_paused)


class SizedProxy(Proxy):
    """For an env that has a length, as EnvPool's do."""

    def __len__(self) -> int:
        return len(self._recordkit.env)


def proxy_for(adapter: Adapter) -> Any:
    return (SizedProxy if hasattr(adapter.env, "__len__") else Proxy)(adapter)


def _rebuilt(
    kind: type[Proxy], adapter_kind: type[Adapter], env: Any, setup: Setup, is_paused: bool
) -> Proxy:
    adapter = adapter_kind(env, setup)
    if is_paused:
        adapter.pause()
    return kind(adapter)
