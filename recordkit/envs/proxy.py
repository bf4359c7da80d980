"""Stands in for an env of any library, so that its trainer cannot tell the difference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self, SupportsIndex

from recordkit.envs.controls import CONTROLS, EnvControls
from recordkit.envs.options import Setup


class Adapter(EnvControls):
    """The recording side of a ``Proxy``. ``CALLS`` names the env's methods that it replaces."""

    CALLS: Sequence[str] = ("reset", "step")

    def __init__(self, env: Any, setup: Setup) -> None:
        self.env, self.setup = env, setup

    def shown_class(self) -> type:
        """The class that ``isinstance`` sees when it is given the recorded env."""
        env: object = self.env
        return env.__class__

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Surround a reset or a step of the env, to tell the recorder if it raises."""
        try:
            yield
        except BaseException:
            self._recorder.has_raised = True
            raise

    def close(self, *args: object, **kwargs: object) -> None:
        self._close_before(self.env.close, *args, **kwargs)


class StandIn:
    """An object that acts as ``holder.env``, except for the attributes in ``overrides``.

    A wrapper of the library's own would not do, because trainers look at those: Stable-Baselines3
    insists on the same wrappers for training and evaluation, and rsl_rl assigns to what it wraps.
    So attributes are read from the env and written to it, and ``isinstance`` sees the env's class.
    """

    def __init__(self, holder: Adapter | SimpleNamespace, **overrides: object) -> None:
        vars(self).update(overrides, _recordkit=holder)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._recordkit.env.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        # The env's own `__deepcopy__`, for example, would make a copy that is not recorded.
        if name.startswith("__") or name == "_recordkit":
            raise AttributeError(name)
        return getattr(self._recordkit.env, name)

    def __setattr__(self, name: str, value: object) -> None:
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

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._recordkit.env.__reduce_ex__(protocol)


class Proxy(StandIn):
    """What ``record`` returns: a stand-in that has the adapter's calls and the controls."""

    def __init__(self, adapter: Adapter) -> None:
        names = (*adapter.CALLS, *CONTROLS, "close")
        super().__init__(adapter, **{name: getattr(adapter, name) for name in names})
        adapter._recorder.close_when_dropped(adapter)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._recordkit.shown_class()  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        adapter = self._recordkit
        return _rebuilt, (type(adapter), adapter.env, adapter.setup, adapter._recorder.is_paused)


class SizedProxy(Proxy):
    """A proxy for an env that has a length, as EnvPool's envs do."""

    def __len__(self) -> int:
        return len(self._recordkit.env)


def proxy_for(adapter: Adapter) -> Proxy:
    return (SizedProxy if hasattr(adapter.env, "__len__") else Proxy)(adapter)


def _rebuilt(adapter_class: type[Adapter], env: object, setup: Setup, is_paused: bool) -> Proxy:
    adapter = adapter_class(env, setup)
    if is_paused:
        adapter.pause()
    return proxy_for(adapter)
