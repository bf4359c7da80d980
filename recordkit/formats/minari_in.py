"""Reads a Minari dataset, through Minari's own storage, an episode at a time."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, key_name
from recordkit.errors import require
from recordkit.formats import layouts, notes, objects
from recordkit.formats.dataset import ArrayRows, Dataset, Rows, Trajectory, as_format_error
from recordkit.formats.minari_out import PRESENT
from recordkit.replay import plain, recipes
from recordkit.replay.spaces import space_leaves, spaces_description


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
        if (present := infos.pop((PRESENT,), None)) is not None:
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
