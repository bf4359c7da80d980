"""Takes a picture from a Gymnasium env, in any of its render modes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

# Where Gymnasium's RenderCollection keeps its frames.
_LIST = "frame_list"


def renderer(env: Any, draw: Callable[[Any, Sequence[int]], Any]) -> Callable[[Sequence[int]], Any]:
    """A ``Source.render`` that doesn't keep the env alive.

    A recorder is freed by the garbage collector, and dm_control hangs if its renderer is too.
    """
    reference = weakref.ref(env)
    return lambda envs: [] if (alive := reference()) is None else draw(alive, envs)


def latest_picture(env: Any, envs: Sequence[int] | None = None) -> Any:
    """What the env looks like now. For a vector env, a list with a picture for each of ``envs``.

    In a mode such as ``"rgb_array_list"``, ``render()`` would empty the list that its user wants.
    """
    mode = str(getattr(env, "render_mode", None))
    base = getattr(env, "unwrapped", env)
    if not mode.endswith("_list"):
        drawn = env.render()
    elif envs is not None and hasattr(base, "call") and all(base.call("has_wrapper_attr", _LIST)):
        drawn = base.call(_LIST)
    elif envs is None and hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(_LIST):
        drawn = env.get_wrapper_attr(_LIST)
    else:
        drawn = env.render()
    if envs is None:
        return one_picture(drawn)
    return [one_picture(drawn[i]) for i in envs] if isinstance(drawn, list | tuple) else drawn


def one_picture(drawn: Any) -> Any:
    """The last of a list of frames, and the colour half of a pair with depth."""
    if isinstance(drawn, list):
        drawn = drawn[-1] if drawn else None
    return drawn[0] if isinstance(drawn, tuple) and drawn else drawn
