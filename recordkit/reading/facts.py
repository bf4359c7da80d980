"""What other parts of the package ask about a recording's episodes, beyond its public methods."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.reading.query.names import field, starts
from recordkit.reading.refreshing import followed
from recordkit.store import format as fmt
from recordkit.store.index import Places

if TYPE_CHECKING:
    from recordkit.reading.recording import Recording


def places_of(episodes: Recording) -> Places:
    """Where the episodes are stored now. It raises if any has been dropped."""
    return followed(episodes._places)


def are_finished(episodes: Recording) -> Array:
    """Whether each episode was recorded from its reset until it terminated or was truncated."""
    ends, from_reset = (field(episodes._places, name) for name in ("end_code", "from_reset"))
    return np.asarray(np.isin(ends, (fmt.TERMINATED, fmt.TRUNCATED)) & from_reset.astype(bool))


def ran_to_the_end(episodes: Recording) -> Array:
    """Whether each episode counts in a mean: it finished, or was cut but is the longest."""
    lengths, from_reset = (field(episodes._places, name) for name in ("length", "from_reset"))
    is_longest = (lengths == lengths.max(initial=0)) & from_reset.astype(bool)
    return np.asarray(are_finished(episodes) | is_longest)


def sub_envs_of(episodes: Recording) -> list[tuple[str | None, int] | None]:
    """For each episode its vector env's id and its index there, or None if it had a single env."""
    headers = [shard.header for shard in episodes._places.shards]
    is_vector = [math.prod(header.get("batch_size") or ()) > 1 for header in headers]
    pairs = zip(episodes._places.shard.tolist(), episodes.values("env").tolist(), strict=True)
    return [(headers[at].get("env_id"), env) if is_vector[at] else None for at, env in pairs]


def origins_of(episodes: Recording) -> list[str | None]:
    """Each reset's seed or random state and its options, as text, where that is known."""
    return [
        None
        if (seed := start.get("seed", start.get("random"))) is None
        else json.dumps([seed, start.get("options")], sort_keys=True)
        for start in starts(episodes._places)
    ]
