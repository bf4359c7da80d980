"""Takes a picture from a Gymnasium env, in any of its render modes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from recordkit._base.arrays import Value

# The attribute in which Gymnasium's RenderCollection keeps its frames.
FRAME_LIST = "frame_list"

# Draws the sub-envs with these indices. It is the type of `Source.render`.
Render = Callable[[Sequence[int]], object]


def renderer(env: object, draw: Callable[[Any, Sequence[int]], object]) -> Render:
    """Return a ``Source.render`` that calls ``draw(env, envs)`` and doesn't keep the env alive.

    The garbage collector frees a recorder, and dm_control hangs if it also frees the renderer.
    """
    reference = weakref.ref(env)
    return lambda envs: [] if (alive := reference()) is None else draw(alive, envs)


def latest_picture(env: Any, envs: Sequence[int] | None = None) -> Any:
    """Return the env's current picture, or for a vector env a list with one for each of ``envs``.

    In a mode such as ``"rgb_array_list"``, ``render()`` would empty the list of frames that the
    user is collecting. So that list is read instead.
    """
    mode = str(getattr(env, "render_mode", None))
    base = getattr(env, "unwrapped", env)
    if not mode.endswith("_list"):
        drawn = env.render()
    elif envs is not None and hasattr(base, "call"):
        has_lists = all(base.call("has_wrapper_attr", FRAME_LIST))
        drawn = base.call(FRAME_LIST) if has_lists else env.render()
    elif envs is None and hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(FRAME_LIST):
        drawn = env.get_wrapper_attr(FRAME_LIST)
    else:
        drawn = env.render()
    if envs is None:
        return one_picture(drawn)
    return [one_picture(drawn[i]) for i in envs] if isinstance(drawn, list | tuple) else drawn


def one_picture(drawn: object) -> Value:
    """Reduce a render to one picture: the last of a list, or the colour of a (colour, depth)."""
    if isinstance(drawn, list):
        drawn = drawn[-1] if drawn else None
    return drawn[0] if isinstance(drawn, tuple) and drawn else drawn
