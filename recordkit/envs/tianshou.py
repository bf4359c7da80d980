"""Records Tianshou's vector envs, whose calls may each be for only some of the sub-envs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from recordkit._base.arrays import Value, as_numpy, own_copy
from recordkit._base.dtypes import Array
from recordkit._base.values import is_tensor
from recordkit.envs.feed import Feed
from recordkit.envs.gymnasium import stacked_frames
from recordkit.envs.leaves import Splitter, stack_layouts
from recordkit.envs.options import Setup
from recordkit.envs.probe import EnvTraits, Inspector, SubEnvInspector, probe
from recordkit.envs.proxy import Adapter
from recordkit.envs.rendering import FRAME_LIST, latest_picture, one_picture, renderer
from recordkit.envs.sb3 import joined_info
from recordkit.errors import InputError
from recordkit.replay.layers import layers
from recordkit.replay.tracking import WrappedSimulator
from recordkit.replay.workers import tracker_for
from recordkit.tape.batch import GIVEN
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call
from recordkit.tape.source import Row, Source

# What a worker in another process can be asked for. A value that it cannot pickle would end it.
_HARMLESS = ("metadata", "render_mode")


class _PartialFeed(Feed):
    """The feed of an env whose sub-envs may sit a call out.

    The recorder's ``observation`` lists each sub-env's latest, or None where that is unknown.
    """

    def hold(self, observation: object) -> None:
        """Keep nothing: a batch has stand-ins for idle sub-envs, so the adapter keeps the list."""
        self.recorder.observation = None

    def observe(self) -> Call:
        if (latest := self.recorder.observation) is None:
            return Call()
        call = self._reset_call(_stacked(latest), None)
        if not (is_known := np.array([row is not None for row in latest])).all():
            call.row |= {(*GIVEN, *key): is_known for key in call.row}
        return call


class VectorEnv(Adapter):
    """The adapter for a ``BaseVectorEnv``, which waits for a reset after each episode.

    An asynchronous one returns the steps that have finished, which may have begun in an earlier
    call. So each sub-env's action and annotations are held until its step is returned.
    """

    CALLS = ("reset", "step", "seed")

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        if setup.autoreset not in (None, "none"):
            raise InputError("Tianshou's envs wait for a reset after each end. Drop autoreset=.")
        self._count, batch, base = len(env), (len(env),), _base_of(env)
        first_env = vars(base.workers[0]).get("env")
        traits = _traits_in_worker(base) if first_env is None else probe(Inspector(first_env))
        # In this process, get_env_attr would pass over the sub-env's wrappers.
        observations, actions = (
            Splitter(kind, batch, getattr(first_env, name, None) or base.get_env_attr(name, 0)[0])
            for kind, name in (("observation", "observation_space"), ("action", "action_space"))
        )
        source = Source(
            batch,
            fps=traits.fps,
            render=None if traits.renderer == "none" else renderer(self, VectorEnv._render),
            prefers_render=setup.prefers_render,
            cameras=stack_layouts(
                observations.shapes(), 1 if first_env is None else stacked_frames(first_env)
            ),
            track=tracker_for(env, batch, _simulators_of),
            description=traits.description(base, observations.spaces, actions.spaces),
        )
        self._recorder, context = setup.make_recorder(), EnvContext.of(base)
        self._feed = _PartialFeed(self._recorder, setup, context, source, (observations, actions))
        self._feed.bind()
        self._base = base
        self._actions: list[object] = [None] * self._count
        self._annotations: list[Row] = [{} for _ in range(self._count)]
        self._pictures: dict[int, Value] = {}

    def seed(self, *args: object, **kwargs: object) -> Any:
        """Tianshou seeds a sub-env by resetting it unseen, so the episodes are cut there."""
        self._recorder.lose_call()
        return self.env.seed(*args, **kwargs)

    def reset(self, env_id: ArrayLike | None = None, **kwargs: object) -> Any:
        envs = self._indices(env_id)
        mask = None if len(set(envs)) == self._count else self._mask(envs)
        with self._calling():
            self._feed.before_reset(mask)
            observations, infos = result = self.env.reset(env_id, **kwargs)
            latest = self._latest_with(envs, observations)
            self._feed.reset(self._batch(envs, observations), self._info(envs, infos), mask)
            self._recorder.observation = latest
        return result

    def step(self, action: Any, id: ArrayLike | None = None) -> Any:
        envs = [] if action is None else self._indices(id)
        with self._calling():
            self._feed.before_step()
            for env, own_action in zip(envs, () if action is None else action, strict=False):
                self._actions[env] = _copied(own_action)
            *outputs, infos = result = self.env.step(action, id)
            if self._base.is_async:
                sent, envs = envs, [int(info["env_id"]) for info in infos]
                self._delay_annotations(sent, envs)
            latest = self._latest_with(envs, outputs[0])
            columns = ([self._actions[env] for env in envs], *outputs)
            step = (*(self._batch(envs, rows) for rows in columns), self._info(envs, infos))
            if len(envs) == self._count:
                self._feed.step(*step, None)
            else:
                self._feed.general_step(*step, active=self._mask(envs))
                # The run counts a frame for every sub-env, but Tianshou only for those that step.
                self._recorder.count.inherited += self._count - len(envs)
            self._recorder.observation = latest
        return result

    def _indices(self, ids: ArrayLike | None) -> list[int]:
        indices = np.arange(self._count)
        return (indices if ids is None else indices[np.asarray(ids, int)]).reshape(-1).tolist()

    def _mask(self, envs: Sequence[int]) -> Array:
        mask = np.zeros(self._count, bool)
        mask[envs] = True
        return mask

    def _by_env(self, envs: Sequence[int], rows: Iterable[Any], absent: object = None) -> list[Any]:
        """Return a list with an entry for every sub-env: its row if it has one, else ``absent``."""
        row_of = dict(zip(envs, rows, strict=True))
        return [row_of.get(env, absent) for env in range(self._count)]

    def _batch(self, envs: Sequence[int], rows: Value) -> Value:
        """Return a value for the whole batch, from the ``rows`` of these sub-envs."""
        is_whole = envs == list(range(self._count))
        if is_whole and type(rows) is np.ndarray and not rows.dtype.hasobject:
            return rows
        return _stacked(self._by_env(envs, rows))

    def _info(self, envs: Sequence[int], infos: Iterable[object]) -> dict[str, Any]:
        return joined_info(self._by_env(envs, infos, {}), self.setup.info_entries)

    def _latest_with(self, envs: Sequence[int], observations: Iterable[object]) -> list[object]:
        latest = list(self._recorder.observation or [None] * self._count)
        for env, observation in zip(envs, observations, strict=True):
            latest[env] = own_copy(observation)
        return latest

    def _delay_annotations(self, sent: Sequence[int], returned: Sequence[int]) -> None:
        """Hold back the annotations of the steps that were sent, and add those that returned."""
        clock = self._recorder.clock
        annotations = clock.annotations.pop(clock.steps, {})
        for env in sent:
            self._annotations[env] = {key: value[env] for key, value in annotations.items()}
        rows = self._by_env(returned, [self._annotations[env] for env in returned], {})
        for key in dict.fromkeys(key for row in rows for key in row):
            values = _stacked([_copied(row.get(key)) for row in rows])
            clock.annotate({key: values, (*GIVEN, *key): np.array([key in row for row in rows])})

    def _render(self, envs: Sequence[int]) -> list[Value]:
        """Render the sub-envs. One that is stepping cannot be asked, and keeps its picture."""
        ready = [env for env in envs if env not in self._base.waiting_id]
        if not ready or (len(ready) < len(envs) and self._recorder.call is None):
            return []
        self._pictures |= {env: _picture(self._base.workers[env]) for env in ready}
        blank = np.zeros_like(self._pictures[ready[0]])
        return [self._pictures.get(env, blank) for env in envs]


def _base_of(env: object) -> Any:
    """The vector env that has the workers, under any wrappers."""
    return next(layer for layer in layers(env) if "workers" in vars(layer))


def _simulators_of(env: object) -> list[WrappedSimulator]:
    """Return the sub-envs to track, unless they are remote or, if asynchronous, a step ahead."""
    base = _base_of(env)
    if base.is_async or "env" not in vars(base.workers[0]):
        return [WrappedSimulator(env)]
    wrappers = list(itertools.takewhile(lambda layer: layer is not base, layers(env)))
    return [WrappedSimulator(worker.env, wrappers[::-1]) for worker in base.workers]


def _traits_in_worker(base: Any) -> EnvTraits:
    attributes = {name: base.get_env_attr(name, 0)[0] for name in _HARMLESS}
    attributes |= dict.fromkeys(("render", "unwrapped", "__str__"), "")
    return probe(SubEnvInspector(attributes.__contains__, attributes.get))


def _picture(worker: Any) -> Value:
    """Render one worker's env, without emptying the list of a mode like ``"rgb_array_list"``."""
    if "env" in vars(worker):
        return latest_picture(worker.env)
    return one_picture(worker.get_env_attr(FRAME_LIST) or worker.render())


def _copied(value: object) -> object:
    """Copy one sub-env's action to the host. A policy's ``Batch`` of actions becomes a dict."""
    if is_tensor(value):
        return as_numpy(value).copy()
    if hasattr(value, "items"):
        return {name: _copied(inner) for name, inner in value.items()}
    return own_copy(value)


def _stacked(rows: Sequence[Any]) -> Value:
    """Stack the sub-envs' values, keeping their nesting, with zeros where a row is None."""
    present = [row for row in rows if row is not None]
    if not present:
        return list(rows)
    first = present[0]
    if isinstance(first, dict) and all(row.keys() == first.keys() for row in present):
        return {name: _stacked([row and row[name] for row in rows]) for name in first}
    if isinstance(first, tuple) and all(len(row) == len(first) for row in present):
        return tuple(_stacked([row and row[index] for row in rows]) for index in range(len(first)))
    try:
        zeros = np.zeros_like(first)
        return np.array([zeros if row is None else row for row in rows])
    except ValueError:  # Their shapes differ.
        return list(rows)
