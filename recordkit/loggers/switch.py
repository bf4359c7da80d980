"""Lets any logger's constructor make that logger in a service instead."""

from __future__ import annotations

import abc
import functools
import inspect
from typing import Any

import recordkit
from recordkit._base import sigterm
from recordkit.errors import InputError, one_of


def own_arguments(kind: Any) -> set[str]:
    """The names that a logger class's constructors take."""
    constructors = [vars(each).get("__init__") for each in getattr(kind, "__mro__", ())]
    found = (inspect.signature(each) for each in constructors if inspect.isfunction(each))
    return {name for signature in found for name in signature.parameters}


class ServiceSwitch(abc.ABCMeta):
    """The metaclass that gives every logger ``service_backend=`` and ``close_on_sigterm=``.

    It must be a metaclass, since a user's own ``__init__`` doesn't know the arguments.
    """

    def __call__(
        cls,
        *args: Any,
        service_backend: str | None = None,
        service_backend_options: dict[str, Any] | None = None,
        use_ray_service: bool = False,  # For users of torchrl.record.
        close_on_sigterm: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        backend = service_backend or ("ray" if use_ray_service else "direct")
        one_of("service_backend", backend, ("direct", "process", "ray"))
        options = dict(service_backend_options or {})
        sigterm.choose(close_on_sigterm)
        if backend == "direct":
            if options:
                raise InputError(
                    "service_backend_options needs service_backend='process' or 'ray'."
                )
            return super().__call__(*args, **kwargs)
        # For users of torchrl.record.
        for theirs, ours in (("context", "mp_context"), ("actor_options", "ray_actor_options")):
            if theirs in options:
                options[ours] = options.pop(theirs)
        service: Any = recordkit.ProcessLogger if backend == "process" else recordkit.RayLogger
        known = service.__init__.__kwdefaults__ or {}
        for option in options:
            one_of("A service option", option, known)
        own = {name: kwargs.pop(name) for name in known.keys() & kwargs.keys() & own_arguments(cls)}
        return service(functools.partial(cls, **own), *args, **options, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        hosted = getattr(instance, "__dict__", {}).get("_hosted_class")
        return super().__instancecheck__(instance) or (
            hosted is not None and issubclass(hosted, cls)
        )
