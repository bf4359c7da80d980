"""Takes what is private out of the parts of a shard that hold the user's arguments.

The other parts describe the env's keys, which may well be called "token" or "secret".
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from recordkit._secrets import without_places, without_secrets

Clean = Callable[[Any], Any]
# What stands for an argument in a recipe or a start, once a part of it had to go.
WITHHELD = "private value"
_FROM_ARGUMENTS = ("env", "env_spec", "metadata", "imported", "worker")


def for_sharing(header: Mapping[str, Any]) -> Clean:
    """The function that cleans a shard's values for an export, given the shard's header."""
    return partial(without_places, hosts=[str(header.get("worker", "")).partition(":")[0]])


def cleaned_header(header: Mapping[str, Any], clean: Clean = without_secrets) -> dict[str, Any]:
    cleaned = {
        name: clean(value) if name in _FROM_ARGUMENTS else value for name, value in header.items()
    }
    if isinstance(replay := header.get("replay"), dict) and "recipes" in replay:
        cleaned["replay"] = replay | {"recipes": _cleaned_recipes(replay["recipes"], clean)}
    return cleaned


def _cleaned_recipes(recipes: object, clean: Clean) -> object:
    """Clean the ``arguments`` of recipes and of their wrappers. Malformed parts stay unchanged."""
    if isinstance(recipes, list):
        return [_cleaned_recipes(recipe, clean) for recipe in recipes]
    if not isinstance(recipes, dict):
        return recipes
    cleaners = {"arguments": cleaned_arguments, "wrappers": _cleaned_recipes}
    return recipes | {
        name: cleaners[name](recipes[name], clean) for name in cleaners if name in recipes
    }


def cleaned_start(start: object, clean: Clean) -> Any:
    if not isinstance(start, dict) or "options" not in start:
        return start
    return start | {"options": cleaned_arguments(start["options"], clean)}


def cleaned_labels(labels: Mapping[str, Any], clean: Clean = without_secrets) -> dict[str, Any]:
    """Clean each label's value, whatever its name, which is the user's word for what happened."""
    return {name: clean(value) for name, value in labels.items()}


def cleaned_arguments(encoded: object, clean: Clean = without_secrets) -> Any:
    """Clean arguments that ``plain.encode`` has encoded.

    An argument that would change is withheld whole, so that no env is ever given a changed value.
    """
    if not (isinstance(encoded, dict) and isinstance(named := encoded.get("dict"), dict)):
        return encoded if clean(bare := _bare(encoded)) == bare else {"other": WITHHELD}
    kept = {}
    for name, value in named.items():
        is_kept = clean(bare := {name: _bare(value)}) == bare
        kept[name if is_kept else clean(name)] = value if is_kept else {"other": WITHHELD}
    return {"dict": kept}


def _bare(encoded: object) -> object:
    """The names, texts and numbers of an encoded value, without the marks of its types."""
    if isinstance(encoded, list):
        return [_bare(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if isinstance(named := encoded.get("dict"), dict):
        return {name: _bare(value) for name, value in named.items()}
    return _bare(encoded.get("tuple"))
