"""Describes how an env was built, and builds it again from what can be trusted.

A *recipe* is that description, as JSON in a recording's header. A recording may be anyone's, so a
recipe never names what is imported or opened: it only chooses among registered ids, known packages
and Gymnasium's own wrappers.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from recordkit.errors import ReplayError
from recordkit.replay import plain
from recordkit.replay.layers import base_of, is_dm_control, is_gymnasium, is_vector, layers

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec


def _repeating_gymnasium(env: Any, count: int) -> object:
    import gymnasium

    class Repeat(gymnasium.Wrapper):
        """A Gymnasium env whose step is ``count`` steps of the env within."""

        def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, object]]:
            total = 0.0
            for _ in range(count):
                observation, reward, terminated, truncated, info = self.env.step(action)
                total += float(reward)
                if terminated or truncated:
                    break
            return observation, total, terminated, truncated, info

    return Repeat(env)


def _repeating_dm_env(env: Any, count: int) -> object:
    import dm_env  # type: ignore[import-untyped]

    class Repeat(dm_env.Environment):
        """A dm_env whose step is ``count`` steps of the env within."""

        def __init__(self) -> None:
            self._env, self.action_repeat = env, count

        def __getattr__(self, name: str) -> object:
            return getattr(env, name)

        def reset(self) -> object:
            return env.reset()

        def step(self, action: object) -> object:
            total = 0.0
            for _ in range(count):
                result = env.step(action)
                if result.first():  # A step after the end is a reset, which has no reward.
                    return result
                total += result.reward
                if result.last():
                    break
            return result._replace(reward=total)

        def observation_spec(self) -> object:
            return env.observation_spec()

        def action_spec(self) -> object:
            return env.action_spec()

        def close(self) -> None:
            env.close()

    return Repeat()


Recipe = dict[str, Any]

# Importing one of these registers its envs with Gymnasium.
KNOWN_PACKAGES = ("ale_py", "gymnasium_robotics", "highway_env", "minigrid", "miniworld", "shimmy")
# Gymnasium's wrappers that take plain arguments, and open no file or window.
_TRUSTED_WRAPPERS = (
    *("AddRenderObservation", "AtariPreprocessing", "ClipAction", "ClipReward", "DelayObservation"),
    *("DiscretizeAction", "DiscretizeObservation", "DtypeObservation", "FilterObservation"),
    *("FlattenObservation", "FrameStackObservation", "GrayscaleObservation", "NormalizeReward"),
    *("MaxAndSkipObservation", "NormalizeObservation", "RepeatAction", "RescaleAction"),
    *("RescaleObservation", "ReshapeObservation", "ResizeObservation", "StickyAction"),
    *("TimeAwareObservation", "TimeLimit"),
)
# The wrappers and transforms that change no action, observation or reward, by their library.
_INERT = {
    "gymnasium": "AddWhiteNoise Autoreset DictInfoToList HumanRendering NumpyToJax NumpyToTorch "
    "ObstructView OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics RecordVideo "
    "RenderCollection",
    "stable_baselines3": "Monitor VecCheckNan VecMonitor VecVideoRecorder",
    "torchrl": "DoubleToFloat InitTracker RewardSum StepCounter TrajCounter VecGymEnvTransform",
}
# The observation wrappers that leave each entry in its place.
_KEEPS_LAYOUT = re.compile("Normalize|Rescale|Dtype|Delay|Flatten")
_PLAIN_WORD = re.compile(r"[\w +-]*")
_OWN_MODEL = re.compile(r"\w+\.xml")
_SUGGESTS_A_PATH = re.compile(
    "file|path|dir(?!ection)|folder|module|entry|import|class|url|xml|asset", re.I
)
_MAX_REPEAT = 10_000
ADVICE = "Pass make_env=, a function that makes the env, or --env module:function."


def _library(layer: object) -> str:
    return type(layer).__module__.partition(".")[0]


def is_inert_name(library: str, name: str) -> bool:
    return name in _INERT.get(library, "").split()


def is_inert(layer: object) -> bool:
    is_ours = hasattr(type(layer), "_recorders")
    return is_ours or is_inert_name(_library(layer), type(layer).__name__)


def _describe_wrapper(layer: object) -> dict[str, object]:
    name = type(vars(layer).get("wrapper", layer)).__name__
    is_of_observations = hasattr(type(layer), "observation") or hasattr(type(layer), "observations")
    marks = {"rearranges": True} if is_of_observations and not _KEEPS_LAYOUT.match(name) else {}
    if _library(layer) != "gymnasium":
        return {"name": type(layer).__name__, **marks}
    layer = vars(layer).get("wrapper", layer)  # A vector wrapper may hold its single form.
    arguments = dict(getattr(layer, "_saved_kwargs", {}))
    arguments.pop("env", None)
    return {"name": name, "arguments": plain.encode_arguments(arguments), **marks}


def wrappers_of(env: object) -> list[object]:
    """The wrappers around the base env that are not inert, innermost first."""
    chain, base = list(layers(env)), base_of(env)
    outer = chain[: next((index for index, layer in enumerate(chain) if layer is base), 0)]
    return [layer for layer in reversed(outer) if not is_inert(layer)]


def wrapped_in(recipe: Recipe, outer: Sequence[object], repeat: int) -> Recipe:
    """The recipe with a batch's or TorchRL's ``outer`` wrappers added, innermost first."""
    wrappers = [_describe_wrapper(layer) for layer in outer if not is_inert(layer)]
    recipe = recipe | {"wrappers": recipe["wrappers"] + wrappers}
    if repeat > 1:
        recipe["repeat"] = repeat * recipe.get("repeat", 1)
    # TorchRL's StepCounter counts the steps outside a frame skip.
    counters = [layer for layer in outer if type(layer).__name__ == "StepCounter"]
    max_steps = [vars(counter).get("max_steps") for counter in counters]
    limits = [limit for limit in (*max_steps, recipe.get("limit")) if type(limit) is int]
    return recipe | {"limit": min(limits)} if limits else recipe


def keeps_layout(recipe: Recipe) -> bool:
    """Whether each entry of an observation is still what the base env has in that place."""
    return not any(wrapper.get("rearranges") for wrapper in recipe["wrappers"])


def describe(env: object) -> Recipe:
    base = base_of(env)
    recipe: Recipe = {
        "class": type(base).__name__,
        "wrappers": [*map(_describe_wrapper, wrappers_of(env))],
    }
    if is_vector(base) and type(limit := vars(base).get("max_episode_steps")) is int:
        recipe["limit"] = limit
    if is_dm_control(base):
        return recipe | {"dm_control": _describe_task(base)}
    if (spec := getattr(base, "spec", None)) is None or not hasattr(spec, "entry_point"):
        return recipe
    registered = getattr(sys.modules.get("gymnasium"), "registry", {}).get(spec.id)
    defaults = getattr(registered, "kwargs", {})
    arguments = {
        name: value
        for name, value in spec.kwargs.items()
        if name != "render_mode"
        and not (name in defaults and _is_default(name, value, defaults[name]))
    }
    if not is_gymnasium(base):  # Its sub-envs are built as the single env of that id.
        for name in ("num_envs", "vectorization_mode", "max_episode_steps"):
            arguments.pop(name, None)
    encoded = plain.encode_arguments(arguments)
    return recipe | {"id": spec.id, "package": _library(base), "arguments": encoded}


def _is_default(name: str, value: object, default: object) -> bool:
    """Whether an argument that is not plain is the default. Gymnasium copies it, so reprs count."""
    if plain.is_plain(plain.encode_arguments({name: value})):
        return False
    texts = (
        re.sub(" at 0x[0-9a-f]+", "", repr([argument, getattr(argument, "__dict__", None)]))
        for argument in (value, default)
    )
    return value is default or (not inspect.isroutine(value) and len(set(texts)) == 1)


def _describe_task(env: Any) -> dict[str, object]:
    """An env of the suite doesn't know its task's name, so this has what tells the tasks apart."""
    task, model = env.task, env.physics.model
    settings = {
        name: value
        for name, value in vars(task).items()
        if type(value) in (bool, int, float, str) and name != "_visualize_reward"
    }
    return {
        "domain": type(task).__module__.removeprefix("dm_control.suite."),
        "task": {"class": type(task).__name__, "sizes": [model.nq, model.ngeom], **settings},
        "visualize_reward": bool(getattr(task, "visualize_reward", False)),
        "flat_observation": bool(env._flat_observation),
        "n_sub_steps": int(env._n_sub_steps),
        "step_limit": math.ceil(min(env._step_limit, 2**62)),
    }


def is_well_formed(recipe: Any) -> bool:
    """Whether a recipe from a header has the form that ``describe`` gives."""

    def has(entries: object, **kinds: type) -> bool:
        return isinstance(entries, dict) and all(type(entries.get(n)) is kinds[n] for n in kinds)

    def has_arguments(entries: dict[str, Any]) -> bool:
        return "arguments" not in entries or has(entries["arguments"], dict=dict)

    if not has(recipe, wrappers=list):
        return False
    if not all(type(recipe.get(name, 1)) is int for name in ("repeat", "limit")):
        return False
    if not all(has(wrapper, name=str) and has_arguments(wrapper) for wrapper in recipe["wrappers"]):
        return False
    if not all(type(name) is str for name in recipe.get("model", ())):
        return False
    if "dm_control" in recipe:
        flags = {"visualize_reward": bool, "flat_observation": bool}
        return has(
            recipe["dm_control"], domain=str, task=dict, n_sub_steps=int, step_limit=int, **flags
        )
    return "id" not in recipe or (has(recipe, id=str, arguments=dict) and has_arguments(recipe))


def _trusted_arguments(owner: str, encoded: Any, spec: EnvSpec | None = None) -> dict[str, object]:
    """Decode the arguments of ``owner``. Raises for one that is not plain, or may name a file."""
    arguments, defaults = {}, getattr(spec, "kwargs", {})
    # These envs look for a bare file name among Gymnasium's own.
    has_models = str(getattr(spec, "entry_point", "")).startswith("gymnasium.envs.mujoco.")
    for name, value in encoded["dict"].items():
        if name in defaults and plain.is_plain(value) and plain.encode(defaults[name]) == value:
            continue
        try:
            arguments[name] = plain.decode(value)
        except plain.NotPlainError as error:
            raise ReplayError(
                f"{owner} took a {error} as {name!r:.100}, which a recording cannot hold. {ADVICE}"
            ) from None
        is_own_model = name == "xml_file" and has_models and _OWN_MODEL.fullmatch(str(value))
        if not is_own_model and (text := path_like_text(name, arguments[name])) is not None:
            raise ReplayError(
                f"{owner} took {text!r:.200} as {name!r:.100}. That may name a file or a module, "
                f"and a recording is not trusted with those. {ADVICE}"
            )
    return arguments


def path_like_text(name: str, value: object) -> str | None:
    """The first text within an argument that could be a path, an address or a module."""
    if isinstance(value, str):
        return None if _PLAIN_WORD.fullmatch(value) and not _SUGGESTS_A_PATH.search(name) else value
    pairs = [(name, item) for item in value] if isinstance(value, list | tuple | dict) else []
    pairs += [(f"{name} {key}", value[key]) for key in value] if isinstance(value, dict) else []
    return next((text for pair in pairs if (text := path_like_text(*pair)) is not None), None)


def registered_spec(recipe: Recipe) -> EnvSpec | None:
    """The ``EnvSpec`` of the recipe's id in this process, or None for dm_control."""
    if "dm_control" in recipe:
        return None
    if "id" not in recipe:
        raise ReplayError(
            f"The env, a {recipe.get('class')!s:.100}, was not made by gymnasium.make, so nothing "
            f"says how to build it. {ADVICE}"
        )
    import gymnasium

    name, package = recipe["id"], recipe.get("package")
    if name not in gymnasium.registry and package in KNOWN_PACKAGES:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ReplayError(f"{name!r:.200} needs {package}. Install it: {error}.") from error
    if name not in gymnasium.registry:
        raise ReplayError(
            f"No env is registered as {name!r:.200} here, and a recording is not trusted to import "
            f"one. Import what registers it first. Or: {ADVICE}"
        )
    return gymnasium.registry[name]


def check(
    recipe: Recipe, spec: EnvSpec | None, with_wrappers: bool, start: Mapping[str, object]
) -> None:
    """Raise if ``build`` would refuse the recipe, or the start's options cannot be trusted."""
    if plain.is_plain(options := start.get("options")):
        _trusted_arguments("The reset", {"dict": {"options": options}})
    if spec is not None:
        _trusted_arguments(spec.id, recipe["arguments"], spec)
    if with_wrappers:
        _trusted_wrappers(recipe)


def _trusted_wrappers(recipe: Recipe) -> list[tuple[str, dict[str, object]]]:
    wrappers = []
    for wrapper in recipe["wrappers"]:
        name = wrapper["name"]
        if name not in _TRUSTED_WRAPPERS or "arguments" not in wrapper:
            raise ReplayError(
                f"The env was under {name!r:.100}, and only Gymnasium's own wrappers with plain "
                f"arguments are built from a recording. {ADVICE}"
            )
        wrappers.append((name, _trusted_arguments(name, wrapper["arguments"])))
    return wrappers


def build(
    recipe: Recipe, spec: EnvSpec | None, with_wrappers: bool, render_mode: str | None = None
) -> Any:
    wrappers = _trusted_wrappers(recipe) if with_wrappers else []
    repeat = min(max(recipe.get("repeat", 1), 1), _MAX_REPEAT) if with_wrappers else 1
    if spec is None:
        env = _build_task(recipe["dm_control"])
        limit = recipe.get("limit", math.inf) * repeat
        env._step_limit = min(recipe["dm_control"]["step_limit"], limit)
        return _repeating_dm_env(env, repeat) if repeat > 1 else env
    import gymnasium

    arguments = _trusted_arguments(spec.id, recipe["arguments"], spec)
    if any(name == "AddRenderObservation" for name, _ in wrappers):
        render_mode = "rgb_array"
    arguments |= {"render_mode": render_mode} if render_mode else {}
    bare = dataclasses.replace(
        spec, kwargs=spec.kwargs | arguments, additional_wrappers=(), order_enforce=False
    )
    env = gymnasium.make(bare, max_episode_steps=-1, disable_env_checker=True)
    for name, options in wrappers[len(wrappers_of(env)) :]:  # An entry point may add the first.
        env = getattr(gymnasium.wrappers, name)(env, **options)
    if repeat > 1:
        env = _repeating_gymnasium(env, repeat)
    if with_wrappers and recipe.get("limit", 0) > 0:
        env = gymnasium.wrappers.TimeLimit(env, recipe["limit"])
    return env


def _build_task(recorded: Mapping[str, Any]) -> Any:
    from dm_control import suite

    domain = recorded["domain"]
    options = {
        "visualize_reward": recorded["visualize_reward"],
        "environment_kwargs": {"flat_observation": recorded["flat_observation"]},
    }
    for name in suite.TASKS_BY_DOMAIN.get(domain, ()):
        env = suite.load(domain, name, **options)
        if _describe_task(env)["task"] == recorded["task"]:
            env._n_sub_steps = min(recorded["n_sub_steps"], _MAX_REPEAT)
            return env
    raise ReplayError(f"dm_control's suite has no such task in {domain!r:.100}. {ADVICE}")
