"""Writes and reads Minari datasets, through Minari's own storage, an episode at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, blanked, key_name, standard, without_next
from recordkit._secrets import HIDDEN
from recordkit.errors import InputError, require
from recordkit.formats import layouts, notes, objects
from recordkit.formats.dataset import ArrayRows, Dataset, Rows, Trajectory, as_format_error
from recordkit.formats.job import Job, nested_names, plain_values, require_every_step, space_of
from recordkit.reading.blocks import varying_error
from recordkit.reading.episode import Episode
from recordkit.reading.facts import places_of
from recordkit.replay import plain, recipes, trees
from recordkit.replay.script import recipe_of
from recordkit.replay.spaces import space_leaves, spaces_description
from recordkit.store.forms import common_info

# The info that is false where the terminal observation is missing.
_PRESENT = "observation_present"


def write_minari(job: Job) -> None:
    minari, first = require("minari", "minari"), job.episodes[0]
    keys, actions = job.numeric_keys(), job.action_keys()
    observed = job.observation_keys(keys)
    if not observed or not actions:
        raise InputError(
            "A Minari dataset needs observations and actions, and these episodes lack one."
        )
    spaces = {json.dumps(kind.provenance.get("spaces")) for kind in job.one_of_each_kind()}
    if len(spaces - {"null"}) > 1:
        raise InputError(
            "The episodes differ in their spaces, and a Minari dataset has one of each."
        )
    unrewarded = (key for key in keys if not job.is_single_reward(key))
    names = dict.fromkeys(without_next(key) for key in unrewarded)
    placed = {*observed, *actions}
    info_keys = [key for key in names if key not in placed and not notes.is_root_flag(key)]
    dtypes = {key: _one_dtype(job, key) for key in (*observed, *actions)}
    places, storage, number = _places(job, observed, actions, info_keys), None, 0
    for episode in job.one_by_one():
        require_every_step(episode, "Minari")
        is_lacking = any(episode.lacks_terminal(("next", *key)) for key in observed)
        # A learner uses the last observation unless the episode terminated, so zeros won't do.
        is_shortened = is_lacking and episode.end != "terminated"
        if is_shortened:
            job.lose("an unterminated episode with no terminal observation loses its last step")
        start = job.first_observed_step(episode, observed)
        steps, rows = (slice(start, episode.length - is_shortened + more) for more in (0, 1))
        if steps.stop <= start:
            continue
        observations = {}
        for key in observed:
            parts = episode.read(key, slice(1)), _whole(episode, ("next", *key), dtypes[key])
            observations[key] = np.concatenate(parts, dtype=dtypes[key])[rows]
        action_values = {key: _whole(episode, key, dtypes[key])[steps] for key in actions}
        infos = _infos(episode, info_keys, rows)
        if is_lacking or episode.provenance.get("may_lack_terminal"):
            infos[_PRESENT] = np.arange(start, rows.stop) < episode.length + (not is_lacking)
        storage = storage or _new_storage(job, observations, action_values)
        is_last = np.arange(start, steps.stop) == steps.stop - 1
        described = notes.describe(job, episode, places, start)
        terminated, truncated = described["terminated"], described["truncated"]
        seed = described["seed"]
        buffer = minari.data_collector.EpisodeBuffer(
            id=number,
            seed=seed if -(2**63) <= (seed or 0) < 2**64 else None,
            options=_native_options(job, described["options"]),
            observations=_nested(first, "observation", observations),
            actions=_nested(first, "action", action_values),
            rewards=episode.rewards[steps],
            terminations=is_last & terminated,
            truncations=is_last & (truncated or not terminated),
            infos=infos,
        )
        storage.update_episodes([buffer])
        metadata = {notes.NAME: described, "labels": job.labels_of(episode)}
        texts = {name: json.dumps(value) for name, value in metadata.items() if value}
        storage.update_episode_metadata([texts], [number])
        number += 1
    if storage is None:
        raise InputError("No step has the observation after it, which Minari requires. Use npz.")


def _places(job: Job, observed: list[Key], actions: list[Key], infos: list[Key]) -> notes.Places:
    def sources(key: Key) -> list[Key | None]:
        return [source if source in job.schema else None for source in (key, ("next", *key))]

    first = job.episodes[0]
    has_own_rewards = any(key[1:] in infos for key in first.reward_keys)
    tree = {
        "observations": _nested(first, "observation", {key: sources(key) for key in observed}),
        "actions": _nested(first, "action", {key: [key] for key in actions}),
        "infos": _tree({_info_path(key, infos): sources(key) for key in infos}, has_tuples=False),
        "rewards": [] if has_own_rewards else [("next", "reward")],
        "terminations": [],
        "truncations": [],
    }
    return {key_name(path): keys for path, keys in trees.leaves(tree)}


def _info_path(key: Key, keys: list[Key]) -> Key:
    return tuple(name.replace("/", ".") for name in nested_names(key, keys))


def _native_options(job: Job, encoded: object) -> dict[str, Any] | None:
    """A reset's options, if each fits an HDF5 attribute: text, or a small array of numbers."""

    def fits(path: Key, value: Any) -> bool:
        is_list = isinstance(value, list) and set(map(type, value)) <= {bool, int, float}
        is_array = is_list or isinstance(value, int | float | np.ndarray | np.generic)
        is_small = is_array and np.asarray(value).dtype.kind in "biuf" and np.size(value) < 4096
        return "/" not in "".join(path) and (is_small or isinstance(value, str))

    if plain.is_plain(encoded):
        if (options := plain.decode(encoded)) is None:
            return None
        if type(options) is dict and all(fits(*leaf) for leaf in _option_leaves(options)):
            return options
    job.lose("a reset's options are left out where they are more than text and numbers")
    return None


def _option_leaves(options: dict[str, Any], path: Key = ()) -> Iterator[tuple[Key, object]]:
    for name, value in options.items():
        is_group = isinstance(value, dict) and value
        yield from _option_leaves(value, (*path, name)) if is_group else [((*path, name), value)]


def _with_output(job: Job, key: Key) -> list[Key]:
    return [source for source in (key, ("next", *key)) if source in job.schema]


def _one_dtype(job: Job, key: Key) -> np.dtype[Any]:
    """The dtype of a key's space, which holds its values and those under "next" in all episodes."""
    keys = _with_output(job, key)
    info = common_info([job.schema[source] for source in keys])
    if info.varies:
        raise varying_error(places_of(job.episodes), *keys)
    return standard(info.dtype)


def _whole(episode: Episode, key: Key, dtype: np.dtype[Any]) -> Array:
    if not (episode.present(key).all() or episode.lacks_terminal(key)):
        raise InputError(
            f"Some steps of {episode.id} lack {key_name(key)!r}. Leave it out with keys."
        )
    return plain_values(episode, key, np.ma.filled(episode[key].astype(dtype), 0))


def _infos(episode: Episode, keys: list[Key], rows: slice) -> dict[str, Any]:
    """Minari's infos, with a row for the reset and one after each step, and a mask of any gaps."""
    infos: dict[Key, Array] = {}
    for key in keys:
        sources = {key: np.s_[:-1], ("next", *key): np.s_[1:]}
        sources = {source: at for source, at in sources.items() if source in episode}
        if not sources:
            continue
        info = common_info([episode.schema[source] for source in sources])
        if info.dtype.hasobject:
            raise varying_error(episode._places, *sources)
        present = np.zeros(episode.length + 1, bool)
        values = np.zeros((len(present), *info.shape), standard(info.dtype))
        values = blanked(np.ma.MaskedArray(values, True))
        for source, at in sources.items():
            is_set = episode.present(source)
            values[at][is_set], present[at] = episode[source][is_set], present[at] | is_set
        infos[_info_path(key, keys)] = values[rows]
        if not present[rows].all():
            infos["present", *_info_path(key, keys)] = present[rows]
    return dict(_tree(infos, has_tuples=False))


def _is_gymnasiums(episode: Episode) -> bool:
    """Whether the episode's keys came from Gymnasium's spaces, so that they can be nested again."""
    specs = (episode.provenance.get("specs") or {}).get("action", {})
    return "spaces" in episode.provenance and any("space" in spec for spec in specs.values())


def _nested(first: Episode, kind: str, values: Mapping[Key, object]) -> object:
    """The values of the observation's or action's keys, nested as the env's space nests them."""
    is_plain = list(values) in ([(kind,)], [("pixels",)])
    if is_plain or (len(values) == 1 and not _is_gymnasiums(first)):
        return next(iter(values.values()))
    if not _is_gymnasiums(first):
        return {".".join(key): value for key, value in values.items()}
    is_below = all(key[0] == kind and len(key) > 1 for key in values)
    return _tree({key[is_below:]: value for key, value in values.items()})


def _tree(values: Mapping[Key, object], has_tuples: bool = True) -> Any:
    if () in values:
        return values[()]
    groups: dict[str, dict[Key, object]] = {}
    for key, value in values.items():
        groups.setdefault(key[0], {})[key[1:]] = value
    tree = {name: _tree(group, has_tuples) for name, group in groups.items()}
    is_tuple = has_tuples and list(tree) == list(map(str, range(len(tree))))
    return tuple(tree.values()) if is_tuple else tree


def _holding_space(job: Job, kind: str, key: Key, values: Array) -> Any:
    """The declared space in the stored dtype, widened where values of another dtype leave it."""
    from gymnasium import spaces

    described = space_of(job.episodes[0], kind, key)
    space = _space(described, values)
    if described.get("dtype") in (None, values.dtype.name) or not isinstance(space, spaces.Box):
        return space
    low, high = space.low, space.high
    for source in _with_output(job, key):
        for block in job.episodes.blocks([source]):
            stored = np.ma.getdata(block[source])[block.present(source)].astype(values.dtype)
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
            number = float(value)
            return least if number <= least else most if number >= most else number

        sides = (np.array(described[side], object) for side in ("low", "high"))
        limits = [np.broadcast_to(np.vectorize(bound, [dtype])(side), shape) for side in sides]
    return spaces.Box(limits[0], limits[1], shape, dtype.type)


def _composed(tree: object) -> Any:
    from gymnasium import spaces

    if isinstance(tree, dict):
        return spaces.Dict({name: _composed(branch) for name, branch in tree.items()})
    return spaces.Tuple(map(_composed, tree)) if isinstance(tree, tuple) else tree


def _env_spec(job: Job) -> Any:
    """The env's spec, or None unless JSON holds all its arguments, since others become text."""
    from gymnasium.envs.registration import EnvSpec

    headers = map(job.header_of, job.one_of_each_kind())
    spec, *others = (header.get("env_spec") or {} for header in headers)
    if not (spec or any(others)):
        return None
    recipe = recipe_of(job.episodes[0])
    layers = [recipe, *recipe["wrappers"]] if recipe else []
    arguments = [layer.get("arguments") for layer in layers]
    try:
        if any(other != spec for other in others):
            raise ValueError("the episodes are of several envs")
        if HIDDEN in json.dumps(spec):
            raise ValueError("an argument has a secret, a host's name or an absolute path")
        json.dumps(plain.decode(arguments))
        if not re.fullmatch(r"[\w.]+:[\w.]+", str(spec.get("entry_point"))) or None in arguments:
            raise ValueError("it has a wrapper or an entry point that cannot be named")
        of_vectors = {"num_envs", "vectorization_mode"}
        kwargs = {name: value for name, value in spec["kwargs"].items() if name not in of_vectors}
        return EnvSpec.from_json(json.dumps(spec | {"kwargs": kwargs}))
    except (TypeError, ValueError, KeyError) as error:
        job.lose(f"there is no env spec for recover_environment(), since {error}")
        return None


def _new_storage(job: Job, observations: dict[Key, Array], actions: dict[Key, Array]) -> Any:
    minari, first, spaces = require("minari", "minari"), job.episodes[0], []
    for kind, values in (("observation", observations), ("action", actions)):
        leaves = {key: _holding_space(job, kind, key, array) for key, array in values.items()}
        spaces.append(_composed(_nested(first, kind, leaves)))
    job.draft.mkdir()
    storage = minari.dataset.minari_storage.MinariStorage.new(
        job.draft / "data", *spaces, _env_spec(job), data_format="hdf5", jpeg_encoding=False
    )
    name = job.target.name if re.search(r"-v\d+$", job.target.name) else f"{job.target.name}-v0"
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
    return storage


def read_minari(path: Path) -> Dataset:
    minari = require("minari", "minari")
    errors = OSError, ValueError, KeyError, TypeError, AttributeError, AssertionError
    with as_format_error(f"{path} is damaged, or no Minari dataset", *errors):
        # Without its spaces, Minari would import and run whatever the dataset names as its env.
        about = json.loads((path / "data/metadata.json").read_bytes())
        if not (about.get("observation_space") and about.get("action_space")):
            raise ValueError("it doesn't give its spaces")
        return of_dataset(minari.MinariDataset(path / "data"))


def of_dataset(source: Any) -> Dataset:
    metadata = list(source.storage.get_episode_metadata(list(source.episode_indices)))
    lengths = [int(about["total_steps"]) for about in metadata]
    first_notes = notes.parse(metadata[0].get(notes.NAME), "episode 0") if metadata else None
    header = _header(source, (first_notes or {}).get("places") or {})

    def read(index: int) -> Trajectory:
        problem = f"Episode {index} of the Minari dataset is damaged"
        with as_format_error(problem, OSError, KeyError, AssertionError):
            data = vars(source[index])
        names = ("observations", "actions", "rewards", "terminations", "truncations")
        arrays = objects.arrays_of({name: data[name] for name in names})
        infos = layouts.with_masks(objects.arrays_of(data["infos"] or {}))
        if (present := infos.pop((_PRESENT,), None)) is not None:
            arrays |= {("present", *key): present for key in arrays if key[0] == "observations"}
        arrays, about, name = layouts.with_masks(arrays), metadata[index], f"episode {index}"
        own_notes = notes.parse(about.get(notes.NAME), name)
        everything = arrays | {("infos", *key): rows for key, rows in infos.items()}
        trajectory = notes.restore(own_notes, everything, lengths[index], name)
        if trajectory is None:
            trajectory = layouts.trajectory(arrays, name)
            _add_infos(trajectory, infos)
            trajectory.options = plain.encode(_plain_options(about.get("options")))
            notes.apply(own_notes, trajectory, arrays, name)
        if isinstance(seed := about.get("seed"), int | np.integer):
            trajectory.seed = int(seed)
        trajectory.header = header | trajectory.header
        trajectory.labels = json.loads(about.get("labels", "{}"))
        return trajectory

    return Dataset("Minari", lengths, read)


def _add_infos(trajectory: Trajectory, infos: dict[Key, Rows]) -> None:
    """Add Minari's infos, each of which has a row after each step and usually one for the reset."""
    for key, rows in infos.items():
        is_taken = layouts.has_meaning(key[0]) or key in trajectory.inputs
        target = (f"info_{key[0]}", *key[1:]) if is_taken else key
        if rows.shape[:1] == (trajectory.length + 1,):
            trajectory.observe(target, rows)
        elif rows.shape[:1] == (trajectory.length,):
            trajectory.outputs[target] = rows
        else:
            trajectory.left_out.append(key_name(("infos", *key)))


def _plain_options(value: object) -> object:
    """HDF5 gives Python's numbers back as numpy's, and a list of texts as an array."""
    if isinstance(value, dict):
        return {name: _plain_options(inner) for name, inner in value.items()}
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return value.tolist()
    return value


def _header(source: Any, own_places: notes.Places) -> dict[str, Any]:
    """The header's spaces and env, with a recipe so that episodes with seeds can be drawn."""
    spaces = []
    for kind in ("observation", "action"):
        leaves, forms = {}, {}
        for path, leaf in space_leaves(getattr(source, f"{kind}_space")):
            key = (kind, *map(str, path))
            leaves[key] = leaf
            forms[key] = ArrayRows(np.empty((0, *(leaf.shape or ())), leaf.dtype))
        keys = {key: place.key for key, place in layouts.places(forms).items()}
        for key in keys:
            if noted := own_places.get(key_name((f"{kind}s", *key[1:]))):
                keys[key] = tuple(noted[0] or keys[key])
        spaces.append({keys[key]: space for key, space in leaves.items()})
    described = spaces_description(*spaces)
    if (spec := source.env_spec) is None:
        return described
    limit = {"name": "TimeLimit", "kwargs": {"max_episode_steps": spec.max_episode_steps}}
    listed = [limit] * bool(spec.max_episode_steps) + list(map(vars, spec.additional_wrappers))
    wrappers = [
        {"name": wrapper["name"], "arguments": plain.encode(wrapper["kwargs"] or {})}
        for wrapper in listed
        if not recipes.is_inert_name("gymnasium", wrapper["name"])
    ]
    arguments = {name: value for name, value in spec.kwargs.items() if name != "render_mode"}
    recipe = {"id": spec.id, "package": str(spec.entry_point).partition(".")[0]}
    recipe |= {"arguments": plain.encode(arguments), "wrappers": wrappers}
    replay = {"imported": True, "recipes": [recipe]}
    return described | {"env": spec.id, "env_spec": json.loads(spec.to_json()), "replay": replay}
