"""Writes and reads Minari datasets, through Minari's own storage, an episode at a time."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import FLAGS, Array, Key, blanked, key_name, standard
from recordkit._base.secrets import HIDDEN
from recordkit.errors import FormatError, InputError, require, warn
from recordkit.formats import layouts, objects, roles
from recordkit.formats.dataset import ArrayRows, Dataset, Trajectory
from recordkit.formats.job import Job
from recordkit.formats.sharing import shared_header, shared_labels
from recordkit.reading.blocks import varying_error
from recordkit.reading.episode import Episode
from recordkit.reading.recording import places_of
from recordkit.replay import plain, recipes
from recordkit.replay.script import recipe_of
from recordkit.replay.spaces import space_leaves, spaces_description
from recordkit.store.forms import common_info

_PRESENT = "observation_present"


# Writing.


def write_minari(job: Job) -> None:
    minari, first = require("minari", "minari"), job.episodes[0]
    keys, actions = job.numeric_keys("Minari"), roles.action_keys(job)
    observed = roles.observation_keys(job, keys)
    if not observed or not actions:
        raise InputError(
            "A Minari dataset needs observations and actions, and these episodes lack one."
        )
    spaces = {json.dumps(each.provenance.get("spaces")) for each in roles.one_of_each_kind(job)}
    if len(spaces - {"null"}) > 1:
        raise InputError(
            "The episodes differ in their spaces, and a Minari dataset has one of each."
        )
    names = dict.fromkeys(
        key[key[0] == "next" :] for key in keys if not roles.is_single_reward(job, key)
    )
    others = [key for key in names if key not in (*observed, *actions) and key[-1] not in FLAGS]
    dtypes = {key: _one_dtype(job, key) for key in (*observed, *actions)}
    storage, shortened, number = None, 0, 0
    for episode in job.one_by_one():
        roles.require_every_step(episode, "Minari")
        is_lacking = any(episode.lacks_terminal(("next", *key)) for key in observed)
        # A learner uses the last observation unless the episode terminated, so zeros won't do.
        is_shortened = is_lacking and episode.end != "terminated"
        length, shortened = episode.length - is_shortened, shortened + is_shortened
        if not length:
            continue
        observations = {
            key: np.concatenate(
                [episode.read(key, slice(1)), _whole(episode, ("next", *key), dtypes[key])],
                dtype=dtypes[key],
            )[: length + 1]
            for key in observed
        }
        chosen = {key: _whole(episode, key, dtypes[key])[:length] for key in actions}
        infos = _infos(episode, others, length + 1)
        if is_lacking or episode.provenance.get("may_lack_terminal"):
            infos[_PRESENT] = np.arange(length + 1) < episode.length + (not is_lacking)
        storage = storage or _new_storage(minari, job, observations, chosen)
        is_last = np.arange(length) == length - 1
        buffer = minari.data_collector.EpisodeBuffer(
            id=number,
            seed=episode.seed if abs(episode.seed or 0) < 2**63 else None,
            observations=_nested(first, "observation", observations),
            actions=_nested(first, "action", chosen),
            rewards=episode.rewards[:length],
            terminations=is_last & (episode.end == "terminated"),
            truncations=is_last & (episode.end != "terminated"),
            infos=infos,
        )
        storage.update_episodes([buffer])
        if labels := shared_labels(episode):
            storage.update_episode_metadata([{"labels": json.dumps(labels)}], [number])
        number += 1
    if storage is None:
        raise InputError("No step has the observation after it, which Minari requires. Use npz.")
    if shortened:
        warn(
            f"{shortened} truncated episode(s) have no terminal observation, which Minari "
            "requires, so their last step is left out."
        )


def _with_output(job: Job, key: Key) -> list[Key]:
    return [own for own in (key, ("next", *key)) if own in job.schema]


def _one_dtype(job: Job, key: Key) -> np.dtype[Any]:
    """The dtype of a key's space, which holds its values and those under "next" in all episodes."""
    keys = _with_output(job, key)
    info = common_info([job.schema[own] for own in keys])
    if info.varies:
        raise varying_error(places_of(job.episodes), *keys)
    return standard(info.dtype)


def _whole(episode: Episode, key: Key, dtype: np.dtype[Any]) -> Array:
    if not (episode.present(key).all() or episode.lacks_terminal(key)):
        raise InputError(
            f"Some steps of {episode.id} lack {key_name(key)!r}. Leave it out with keys."
        )
    return roles.plain_values(episode, key, np.ma.filled(episode[key].astype(dtype), 0))


def _infos(episode: Episode, keys: list[Key], rows: int) -> dict[str, Any]:
    """Each has a row for the reset and one after each step, and a mask if it lacks any."""
    infos: dict[str, Any] = {}
    for key in keys:
        places = [(key, np.s_[:-1]), (("next", *key), np.s_[1:])]
        places = [place for place in places if place[0] in episode]
        if places:
            info = common_info([episode.schema[source] for source, _ in places])
            if info.dtype.hasobject:
                raise varying_error(episode._places, *(source for source, _ in places))
            present = np.zeros(episode.length + 1, bool)
            values = np.zeros((len(present), *info.shape), standard(info.dtype))
            values = blanked(np.ma.MaskedArray(values, True))
            for source, at in places:
                has = episode.present(source)
                values[at][has], present[at] = episode[source][has], present[at] | has
            name = ".".join(key).replace("/", ".")
            infos[name] = values[:rows]
            if not present[:rows].all():
                infos.setdefault("present", {})[name] = present[:rows]
    return infos


def _is_gymnasiums(episode: Episode) -> bool:
    """Whether its keys came from Gymnasium's spaces, so that these can be nested again."""
    specs = (episode.provenance.get("specs") or {}).get("action", {})
    return "spaces" in episode.provenance and any("space" in each for each in specs.values())


def _nested(first: Episode, kind: str, values: dict[Key, Any]) -> Any:
    is_plain = list(values) in ([(kind,)], [("pixels",)])
    if is_plain or (len(values) == 1 and not _is_gymnasiums(first)):
        return next(iter(values.values()))
    if not _is_gymnasiums(first):
        return {".".join(key): value for key, value in values.items()}
    is_below = all(key[0] == kind and len(key) > 1 for key in values)
    return _tree({key[is_below:]: value for key, value in values.items()})


def _tree(values: dict[Key, Any]) -> Any:
    if () in values:
        return values[()]
    names = dict.fromkeys(key[0] for key in values)
    tree = {n: _tree({k[1:]: v for k, v in values.items() if k[0] == n}) for n in names}
    return tuple(tree.values()) if list(tree) == list(map(str, range(len(tree)))) else tree


def _holding_space(job: Job, kind: str, key: Key, values: Array) -> Any:
    """The declared space in the stored dtype, widened where values of another dtype leave it."""
    from gymnasium import spaces

    described = roles.space_of(job.episodes[0], kind, key)
    space = _space(described, values)
    if described.get("dtype") in (None, values.dtype.name) or not isinstance(space, spaces.Box):
        return space
    low, high = space.low, space.high
    for own in _with_output(job, key):
        for block in job.episodes.blocks([own]):
            stored = np.ma.getdata(block[own])[block.present(own)].astype(values.dtype)
            low = np.fmin.reduce(np.concatenate([low[None], stored]))
            high = np.fmax.reduce(np.concatenate([high[None], stored]))
    return spaces.Box(np.asarray(low), np.asarray(high), space.shape, values.dtype.type)


def _space(described: dict[str, Any], values: Array) -> Any:
    from gymnasium import spaces

    shape, dtype = values.shape[1:], values.dtype
    if dtype.kind == "f":  # No discrete space holds floats.
        described = {side: described[side] for side in ("low", "high") if side in described}
    match = re.fullmatch(r"Discrete\((\d+)\)", described.get("space", ""))
    count = described.get("n") or (match and int(match[1]))
    if described.get("type") == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if "nvec" in described and np.shape(described["nvec"]) == shape:
        return spaces.MultiDiscrete(described["nvec"], dtype, start=described.get("start"))
    if count and not shape:
        return spaces.Discrete(count, start=described.get("start", 0))
    limits: Any = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    if "low" in described and np.shape(described["low"]) in ((), shape):
        least, most = limits

        def bound(value: Any) -> Any:  # A float cannot hold the ends of int64.
            return (
                least if float(value) <= least else most if float(value) >= most else float(value)
            )

        sides = (np.array(described[side], object) for side in ("low", "high"))
        limits = [np.broadcast_to(np.vectorize(bound, [dtype])(side), shape) for side in sides]
    return spaces.Box(limits[0], limits[1], shape, dtype.type)


def _composed(tree: Any) -> Any:
    from gymnasium import spaces

    if isinstance(tree, dict):
        return spaces.Dict({name: _composed(each) for name, each in tree.items()})
    return spaces.Tuple(map(_composed, tree)) if isinstance(tree, tuple) else tree


def _env_spec(episode: Episode) -> Any:
    """None unless JSON holds all of its arguments, since the header has only the others' text."""
    from gymnasium.envs.registration import EnvSpec

    spec, recipe = shared_header(episode).get("env_spec"), recipe_of(episode)
    if not spec:
        return None
    arguments = [each.get("arguments") for each in [recipe, *recipe["wrappers"]]] if recipe else []
    try:
        if HIDDEN in json.dumps(spec):
            raise ValueError("an argument has a secret, a host's name or an absolute path")
        json.dumps(plain.decode(arguments))
        if not re.fullmatch(r"[\w.]+:[\w.]+", str(spec.get("entry_point"))) or None in arguments:
            raise ValueError("it has a wrapper or an entry point that cannot be named")
        own = {"num_envs", "vectorization_mode"}
        kwargs = {name: each for name, each in spec["kwargs"].items() if name not in own}
        return EnvSpec.from_json(json.dumps(spec | {"kwargs": kwargs}))
    except (TypeError, ValueError, KeyError) as error:
        warn(f"The Minari dataset has no env spec, so recover_environment() won't work: {error}.")
        return None


def _new_storage(
    minari: Any, job: Job, observations: dict[Key, Array], actions: dict[Key, Array]
) -> Any:
    first, spaces = job.episodes[0], []
    for kind, values in (("observation", observations), ("action", actions)):
        found = {key: _holding_space(job, kind, key, it) for key, it in values.items()}
        spaces.append(_composed(_nested(first, kind, found)))
    job.draft.mkdir()
    storage = minari.dataset.minari_storage.MinariStorage.new(
        job.draft / "data", *spaces, _env_spec(first), data_format="hdf5", jpeg_encoding=False
    )
    name = job.target.name if re.search(r"-v\d+$", job.target.name) else f"{job.target.name}-v0"
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
    if pictures := roles.picture_layouts(job):
        storage.update_metadata({"picture_layouts": pictures})
    return storage


# Reading.


def read_minari(path: Path) -> Dataset:
    minari = require("minari", "minari")
    try:
        # Without its spaces, Minari would import and run whatever the dataset names as its env.
        about = json.loads((path / "data/metadata.json").read_bytes())
        if not (about.get("observation_space") and about.get("action_space")):
            raise ValueError("it doesn't give its spaces")
        return of_dataset(minari.MinariDataset(path / "data"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, AssertionError) as error:
        raise FormatError(f"{path} is damaged, or no Minari dataset: {error}.") from error


def of_dataset(source: Any) -> Dataset:
    metadata = list(source.storage.get_episode_metadata(list(source.episode_indices)))

    def one(index: int) -> Trajectory:
        try:
            data = vars(source[index])
        except (OSError, KeyError, AssertionError) as error:
            raise FormatError(
                f"Episode {index} of the Minari dataset is damaged: {error}."
            ) from error
        names = ("observations", "actions", "rewards", "terminations", "truncations")
        arrays = objects.arrays_of({name: data[name] for name in names})
        infos = layouts.with_masks(objects.arrays_of(data["infos"] or {}))
        if (present := infos.pop((_PRESENT,), None)) is not None:
            arrays |= {("present", *key): present for key in arrays if key[0] == "observations"}
        found = layouts.trajectory(layouts.with_masks(arrays), f"episode {index}")
        for key, rows in infos.items():
            is_taken = layouts.has_meaning(key[0]) or key in found.inputs
            own = (f"info_{key[0]}", *key[1:]) if is_taken else key
            if rows.shape[:1] == (found.length + 1,):
                found.observe(own, rows)
            else:
                found.left_out.append(key_name(("infos", *key)))
        seed = metadata[index].get("seed")
        found.seed = int(seed) if isinstance(seed, int | np.integer) else None
        found.labels = json.loads(metadata[index].get("labels", "{}"))
        return found

    lengths = [int(each["total_steps"]) for each in metadata]
    pictures = roles.declared_layouts(source.storage.metadata)
    return Dataset("Minari", lengths, one, _header(source), layouts=pictures)


def _header(source: Any) -> dict[str, Any]:
    """With the spaces, and a recipe so that episodes with seeds can be drawn."""
    spaces = []
    for kind in ("observation", "action"):
        leaves = {
            (kind, *map(str, at)): it for at, it in space_leaves(getattr(source, f"{kind}_space"))
        }
        forms = {
            key: ArrayRows(np.empty((0, *(it.shape or ())), it.dtype)) for key, it in leaves.items()
        }
        spaces.append({place.key: leaves[key] for key, place in layouts.places(forms).items()})
    described = spaces_description(*spaces)
    if (spec := source.env_spec) is None:
        return described
    limit = {"name": "TimeLimit", "kwargs": {"max_episode_steps": spec.max_episode_steps}}
    listed = [limit] * bool(spec.max_episode_steps) + list(map(vars, spec.additional_wrappers))
    wrappers = [
        {"name": each["name"], "arguments": plain.encode(each["kwargs"] or {})}
        for each in listed
        if not recipes.is_inert_name("gymnasium", each["name"])
    ]
    arguments = {name: each for name, each in spec.kwargs.items() if name != "render_mode"}
    recipe = {"id": spec.id, "package": str(spec.entry_point).partition(".")[0]}
    recipe |= {"arguments": plain.encode(arguments), "wrappers": wrappers}
    replay = {"imported": True, "recipes": [recipe]}
    return described | {"env": spec.id, "env_spec": json.loads(spec.to_json()), "replay": replay}
