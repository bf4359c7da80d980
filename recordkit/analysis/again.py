"""``run_again``, which runs a policy from the starts of recorded episodes."""

from __future__ import annotations

import itertools
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from recordkit.envs.annotations import label
from recordkit.envs.one_line import record
from recordkit.errors import InputError, ReplayError, whole_number
from recordkit.loggers.csv import logger_for
from recordkit.loggers.foreign import LoggerOrFolder, as_client
from recordkit.reading.episode import Episode
from recordkit.reading.recording import Recording, open_recording
from recordkit.replay import recipes
from recordkit.replay.drawn import MakeEnv, check_make_env
from recordkit.replay.drivers import Driver
from recordkit.replay.layers import is_torchrl
from recordkit.replay.player import Player
from recordkit.replay.poses import State, checked_state
from recordkit.replay.script import Script

_MAX_STEPS = 100_000


def run_again(
    episodes: Episode | Iterable[Episode],
    policy: Callable[[Any], Any],
    folder: LoggerOrFolder,
    *,
    make_env: MakeEnv | None = None,
    state: State | None = None,
    max_steps: int = _MAX_STEPS,
    tag: str = "again",
    step: int = 0,
    **options: Any,
) -> Recording:
    """Run a policy from the start of each episode, and return the new episodes in the same order.

    Each has the labels ``original``, which is an id, and ``original_return``. It has the
    names and the ``info_keys`` of its original, and that one's training step.

    Args:
        episodes: one episode, a ``Recording``, or any episodes that were stored from their reset.
        policy: given an observation, it returns an action. On dm_env it is given the ``TimeStep``,
            and on TorchRL it takes and returns a tensordict.
        folder: the run to record into, or a logger.
        make_env: a function that makes one env. By default it is built as the recording says, as a
            Gymnasium env or one of dm_control.
        state: the ``(get, set)`` that the episodes were recorded with, if any.
        max_steps: an episode is cut once the policy has taken this many steps.
        step: where the policy takes over. The steps before it repeat the recorded actions. A
            negative one counts from the end, and in a shorter episode means the start.
        tag, **options: as for ``record``. No video is recorded unless ``video=True``.
    """
    chosen = Recording.join(episodes)
    whole_number("max_steps", max_steps)
    whole_number("step", step, least=-(2**32))
    check_make_env(make_env)
    if not callable(policy):
        raise InputError(f"policy must be a function of the observation, got {policy!r:.100}.")
    if not len(chosen):
        raise InputError("There are no episodes to run again. Loosen the filter.")
    if not options.get("episodes", True):
        raise InputError("run_again returns the episodes that it stores. Drop episodes=False.")
    scripts = deque(map(Script, chosen))
    for script in scripts:
        script.require_steps(checked_state(state))
        if script.steps[0] or not script.starts_at_reset:
            raise InputError(f"The start of episode {script.name} was not stored.")
        if step and not (script.is_whole and script.actions(0) and step < script.steps[-1]):
            raise InputError(
                f"step={step} needs every action of an episode that is longer than that, and "
                f"{script.name} is shorter, thinned, or stored without actions. Leave it out."
            )
        if make_env is None:
            needed = script.require_recipe()
            recipes.check(needed, recipes.registered_spec(needed), True, script.start)
    logger, call = logger_for(folder, is_visit=True), uuid.uuid4().hex[:16]
    metadata = {**(options.get("metadata") or {}), "run_again": call}
    options = {"video": False, **options, "metadata": metadata, "state": state, "tag": tag}
    training_step = 0
    if "start_step" not in options:
        options.setdefault("global_step", lambda: training_step)
    options["if_exists"] = "resume"  # Each call has metadata of its own, and may have another env.
    # A script holds the steps that were last read from it, so each is let go once it has run.
    pairs = ((episode, scripts.popleft()) for episode in chosen)
    for recipe, alike in itertools.groupby(pairs, lambda it: None if make_env else it[1].recipe):
        env = make_env() if make_env else _rebuilt(recipe, options["video"])
        try:
            env = record(env, logger, **_as_before(chosen[0], env) | options)
            for episode, script in alike:
                training_step = episode.global_step
                player = Player(env, script, state)
                _take_to(env, episode, player, step)
                _hand_over(env, player.driver, policy, max_steps)
        finally:
            env.close()
    client = as_client(logger, "log_scalar")
    return open_recording(client._home().recording(client._full_name(tag))).where(
        f'metadata.run_again == "{call}"'
    )


def _as_before(first: Episode, env: Any) -> dict[str, Any]:
    """The options that give the new episodes the names and the entries of info of the old ones."""
    header = first.provenance
    names = {key: texts for key, texts in header.get("names", {}).items() if key in first}
    if is_torchrl(env):  # Its outputs are all stored.
        return {"names": names}
    return {"names": names, "info_keys": [tuple(key) for key in header.get("info_keys", ())]}


def _rebuilt(recipe: Any, is_filmed: bool) -> Any:
    spec = recipes.registered_spec(recipe)
    if names := [each["name"] for each in recipe["wrappers"] if "Normalize" in each["name"]]:
        raise ReplayError(
            f"{' and '.join(names)} would start with no statistics, so the policy would not see or "
            "earn what it did in training. Pass make_env=, and load the statistics there."
        )
    return recipes.build(recipe, spec, True, "rgb_array" if is_filmed else None)


def _take_to(env: Any, episode: Episode, player: Player, step: int) -> None:
    if player.driver.is_batch:
        raise InputError("make_env must make a single env, not a batch.")
    player.go_to(0)
    label(env, original=episode.id, original_return=episode.total_reward)
    for _ in range(step if step >= 0 else episode.length + step):
        player.step()


def _hand_over(env: Any, driver: Driver, policy: Any, max_steps: int) -> None:
    with ExitStack() as stack:
        if is_torchrl(env):
            import torch

            stack.enter_context(torch.no_grad())
        for _ in range(max_steps):
            driver.step(policy(driver.result))
            if driver.is_over:
                break
