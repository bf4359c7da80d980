"""Reads a Minari dataset, through Minari's own storage, an episode at a time."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, key_name
from recordkit.errors import FormatError, require
from recordkit.formats import layouts, notes, objects
from recordkit.formats.dataset import ArrayRows, Dataset, Rows, Trajectory
from recordkit.formats.minari_out import PRESENT
from recordkit.replay import plain, recipes
from recordkit.replay.spaces import space_leaves, spaces_description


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
    lengths = [int(about["total_steps"]) for about in metadata]
    first_notes = notes.parse(metadata[0].get(notes.NAME), "episode 0") if metadata else None
    header = _header(source, (first_notes or {}).get("places") or {})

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
        if (present := infos.pop((PRESENT,), None)) is not None:
            arrays |= {("present", *key): present for key in arrays if key[0] == "observations"}
        arrays, about, name = layouts.with_masks(arrays), metadata[index], f"episode {index}"
        own_notes = notes.parse(about.get(notes.NAME), name)
        everything = arrays | {("infos", *key): rows for key, rows in infos.items()}
        found = notes.restore(own_notes, everything, lengths[index], name)
        if found is None:
            found = layouts.trajectory(arrays, name)
            _add_infos(found, infos)
            found.options = plain.encode(_plain_options(about.get("options")))
            notes.apply(own_notes, found, arrays, name)
        if isinstance(seed := about.get("seed"), int | np.integer):
            found.seed = int(seed)
        found.header, found.labels = header | found.header, json.loads(about.get("labels", "{}"))
        return found

    return Dataset("Minari", lengths, one)


def _add_infos(found: Trajectory, infos: dict[Key, Rows]) -> None:
    """An info has a row after each step, and usually one for the reset."""
    for key, rows in infos.items():
        is_taken = layouts.has_meaning(key[0]) or key in found.inputs
        own = (f"info_{key[0]}", *key[1:]) if is_taken else key
        if rows.shape[:1] == (found.length + 1,):
            found.observe(own, rows)
        elif rows.shape[:1] == (found.length,):
            found.outputs[own] = rows
        else:
            found.left_out.append(key_name(("infos", *key)))


def _plain_options(value: Any) -> Any:
    """HDF5 gives Python's numbers back as numpy's, and a list of texts as an array."""
    if isinstance(value, dict):
        return {name: _plain_options(inner) for name, inner in value.items()}
    is_texts = isinstance(value, np.ndarray) and value.dtype.hasobject
    return value.tolist() if is_texts or isinstance(value, np.generic) else value


def _header(source: Any, own_places: notes.Places) -> dict[str, Any]:
    """With the spaces, and a recipe so that episodes with seeds can be drawn."""
    spaces = []
    for kind in ("observation", "action"):
        leaves = {
            (kind, *map(str, at)): it for at, it in space_leaves(getattr(source, f"{kind}_space"))
        }
        forms = {
            key: ArrayRows(np.empty((0, *(it.shape or ())), it.dtype)) for key, it in leaves.items()
        }
        keys = {key: place.key for key, place in layouts.places(forms).items()}
        for key in keys:
            if own := own_places.get(key_name((f"{kind}s", *key[1:]))):
                keys[key] = tuple(own[0] or keys[key])
        spaces.append({keys[key]: space for key, space in leaves.items()})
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
