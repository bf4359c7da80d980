"""Takes one env's calls of a method, where no wrapper of ours can see them.

The hook is in the env's class, and only while it is needed. An attribute of the env itself would be
shared with its copies, which would then act on the original.
"""

from __future__ import annotations

import inspect
import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

# It is given the method that it stands in for, and then the call's arguments.
Taker = Callable[..., Any]


class _Hook:
    """A descriptor that gives a hooked env its ``_Method``, and any other its usual one."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self.name = kind, name
        self._own_method = vars(kind).get(name)
        # By the id of the env.
        self.methods: dict[int, _Method] = {}

    def remove(self, env_id: int, taker: Taker) -> None:
        """With its last env, the class is put back as it was."""
        self.methods[env_id].takers.remove(taker)
        if not self.methods[env_id].takers:
            del self.methods[env_id]
        if self.methods or vars(self._kind).get(self.name) is not self:
            return
        if self._own_method is None:
            delattr(self._kind, self.name)
        else:
            setattr(self._kind, self.name, self._own_method)

    def original(self, env: Any, kind: type | None = None) -> Any:
        if self._own_method is not None:
            return self._own_method.__get__(env, kind)
        return getattr(super(self._kind, kind if env is None else env), self.name)

    def __get__(self, env: Any, kind: type | None = None) -> Any:
        return self.methods.get(id(env)) or self.original(env, kind)

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that is pickled whole, as one of the main script is, gets its method back."""
        return operator.getitem, ((self.original(None, self._kind),), 0)


class _Method:
    """One env's hooked method. The latest taker is the outermost."""

    def __init__(self, hook: _Hook, env: Any) -> None:
        self._hook, self._env = hook, weakref.ref(env)
        self.takers: list[Taker] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._hook.original(self._env())
        for taker in self.takers[:-1]:
            call = partial(taker, call)
        return self.takers[-1](call, *args, **kwargs) if self.takers else call(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Gymnasium's checks look at it."""
        return inspect.signature(self._hook.original(self._env()))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._env(), self._hook.name)


def hook(env: Any, name: str, taker: Taker) -> Callable[[], object]:
    """Give ``taker`` the env's calls, until the env is freed or the result is called."""
    if not isinstance(found := vars(type(env)).get(name), _Hook):
        setattr(type(env), name, found := _Hook(type(env), name))
    found.methods.setdefault(id(env), _Method(found, env)).takers.append(taker)
    unhook = weakref.finalize(env, found.remove, id(env), taker)
    unhook.atexit = False
    return unhook
