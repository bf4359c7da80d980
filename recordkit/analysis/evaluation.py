"""``evaluate`` and ``run_again``, which run a policy from starts that can be repeated."""

from __future__ import annotations

import itertools
import numbers
import os
import pickle
import random
import subprocess
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from recordkit._base import forks
from recordkit._base.progress import progress_bar
from recordkit._base.values import is_instance
from recordkit.analysis.comparison import CHOSEN, were_chosen_by_outcome
from recordkit.envs.annotations import label
from recordkit.envs.one_line import record
from recordkit.errors import InputError, RecordkitError, ReplayError, whole_number
from recordkit.loggers.csv import logger_for
from recordkit.loggers.foreign import LoggerLike, LoggerOrFolder, as_client
from recordkit.reading import query
from recordkit.reading.episode import Episode
from recordkit.reading.facts import places_of
from recordkit.reading.recording import Recording, open_recording
from recordkit.replay import recipes
from recordkit.replay.drawn import MakeEnv, check_make_env
from recordkit.replay.drivers import Driver, driver_for
from recordkit.replay.layers import is_gymnasium, is_torchrl
from recordkit.replay.player import Player
from recordkit.replay.poses import State, checked_state
from recordkit.replay.script import Script, recipe_of

Start = int | Episode
_MAX_STEPS = 100_000
# A part has an env and a shard of its own. The parts are the same for any number of workers.
_LEAST_PART, _MOST_PARTS = 10, 64
# A task runs some episodes, and calls its argument after each.
Task = Callable[[Callable[[], object]], object]
# Envs and their imports print, so a worker first puts its standard output aside for the replies.
_WORKER = (
    "import os; replies = os.dup(1); os.dup2(2, 1); "
    "from recordkit.analysis.evaluation import _work; _work(replies)"
)
_EPISODE, _ERROR = b".", b"!"


@dataclass(frozen=True)
class Policy:
    """A function of the observation, or a TorchRL module. It pickles, to go to a worker."""

    function: Any
    is_deterministic: bool

    @property
    def takes_tensordicts(self) -> bool:
        return is_instance(self.function, "tensordict.nn", "TensorDictModuleBase")

    @contextmanager
    def acting(self, is_on_torchrl: bool) -> Iterator[Callable[[Any], Any]]:
        """Put the policy in evaluation mode for one episode, and yield its acting function."""
        with ExitStack() as stack:
            is_module = is_instance(self.function, "torch.nn", "Module")
            if is_module or is_on_torchrl:
                stack.enter_context(sys.modules["torch"].no_grad())
            if is_module:
                for module in self.function.modules():
                    stack.callback(setattr, module, "training", module.training)
                self.function.eval()
            if self.takes_tensordicts:
                from torchrl.envs import ExplorationType, set_exploration_type

                kind = "DETERMINISTIC" if self.is_deterministic else "RANDOM"
                stack.enter_context(set_exploration_type(ExplorationType[kind]))
            yield self._actor()

    def _actor(self) -> Callable[[Any], Any]:
        return self.function  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Sb3Policy(Policy):
    """The network of a Stable-Baselines3 model, with its ``VecNormalize`` if it has one."""

    normaliser: Any

    def _actor(self) -> Callable[[Any], Any]:
        memory = None

        def act(observation: Any) -> Any:
            nonlocal memory
            if self.normaliser is not None:
                observation = self.normaliser.normalize_obs(observation)
            is_first = np.array([memory is None])
            action, memory = self.function.predict(
                observation, memory, is_first, self.is_deterministic
            )
            return action[()]

        return act


def _had_normaliser(model: Any) -> bool:
    """Whether a saved Stable-Baselines3 model was trained under a ``VecNormalize``.

    Such a model keeps its last observation twice: normalised, and as it was. An off-policy model
    sets that second attribute without one too, to the observation of the step before.
    """
    return model._last_original_obs is not None and not hasattr(model, "replay_buffer")


def _as_policy(policy: Any, is_deterministic: bool) -> Policy:
    is_pair = isinstance(policy, tuple) and len(policy) == 2
    model, normaliser = policy if is_pair else (policy, None)
    if not is_instance(model, "stable_baselines3.common.base_class", "BaseAlgorithm"):
        if not callable(policy):
            raise InputError(
                "policy must be a function of the observation, a TorchRL module or a "
                f"Stable-Baselines3 model, got {policy!r:.100}."
            )
        return Policy(policy, is_deterministic)
    normaliser = normaliser if is_pair else model.get_vec_normalize_env()
    if normaliser is None and not is_pair and _had_normaliser(model):
        raise InputError(
            "This model was trained under a VecNormalize, which it no longer has. Pass "
            "(model, VecNormalize.load(path, venv)) as the policy, or (model, None) if that left "
            "the observations alone."
        )
    if normaliser is not None and not hasattr(normaliser, "normalize_obs"):
        raise InputError(f"A model comes with its VecNormalize, got {normaliser!r:.100}.")
    return _Sb3Policy(model.policy, is_deterministic, normaliser)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed Python, numpy and torch, and afterwards restore their random states.

    Torch computes on one thread meanwhile, so that its rounding is the same in every process.
    """
    # The env is given the same seed, and the policy must not draw the env's numbers.
    seed = int(np.random.SeedSequence([seed, 1]).generate_state(1)[0])
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if (torch := sys.modules.get("torch")) is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
        yield


def evaluate(
    policy: Any,
    env: str | MakeEnv | None,
    folder: LoggerOrFolder,
    *,
    tag: str = "eval",
    starts: int | Iterable[int] | Episode | Iterable[Episode] = 100,
    step: int | None = None,
    workers: int = 1,
    deterministic: bool = True,
    max_steps: int = _MAX_STEPS,
    **options: Any,
) -> Recording:
    """Run one episode from each start, and return the new episodes in the order of the starts.

    The episodes are recorded, and their mean return, length and success are logged, under ``tag``.
    Python's, numpy's and torch's random numbers are seeded for each episode, and the caller's are
    left as they were.

    Args:
        policy: a function of the observation, a TorchRL module, or a Stable-Baselines3 model. A
            model uses its own ``VecNormalize``, or the one in a pair ``(model, normaliser)``.
        env: a Gymnasium id, or a function that makes one env of Gymnasium, TorchRL or dm_env. With
            None, the env is rebuilt from the recorded episodes in ``starts``.
        folder: the run to record into, or a logger.
        tag: the name of the recording.
        starts: a count ``n``, for the seeds 0 to ``n - 1``; a list of seeds; or recorded episodes.
        step: the policy's training step. By default the highest that the run has logged.
        workers: the number of processes. The episodes are the same for any number.
        deterministic: if false, a TorchRL module or a model samples its actions.
        max_steps: an episode is cut after this many steps.
        **options: as for ``record``. No video is recorded unless ``video=True``.
    """
    listed, logger = _as_starts(starts), logger_for(folder, is_visit=True)
    client = as_client(logger, "log_metrics")
    step = client._run_dir().latest() if step is None else whole_number("step", step, least=0)
    options = _noting_choice(starts, listed, {"stats": False, **options, "tag": tag})
    plan = _Plan(_as_policy(policy, deterministic), logger, options, max_steps, step, 0)
    size = max(_LEAST_PART, -(-len(listed) // _MOST_PARTS))
    episodes = plan.run(env, listed, size, whole_number("workers", workers))
    if not options["stats"]:
        client.log_metrics({f"{tag}/{name}": mean for name, mean in _means(episodes).items()}, step)
        client.flush()
    return episodes


def run_again(
    episodes: Episode | Iterable[Episode],
    policy: Any,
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

    Each new episode has the labels ``original``, which is the id of the episode that it repeats,
    and ``original_return``. It also has that episode's dimension names, ``info_keys`` and training
    step.

    Args:
        episodes: one episode, a ``Recording``, or any episodes that were stored from their reset.
        policy: as for ``evaluate``. On dm_env a function is given the ``TimeStep``, and on TorchRL
            it takes and returns a tensordict.
        folder: the run to record into, or a logger.
        make_env: a function that makes one env. By default it is built as the recording says, as a
            Gymnasium env or one of dm_control.
        state: the ``(get, set)`` that the episodes were recorded with, if any.
        max_steps: an episode is cut once the policy has taken this many steps.
        step: where the policy takes over. The steps before it repeat the recorded actions. A
            negative one counts from the end, and in a shorter episode means the start.
        tag, **options: as for ``record``. No video is recorded unless ``video=True``.
    """
    check_make_env(make_env)
    listed, takeover = _as_starts(Recording.join(episodes)), whole_number("step", step, -(2**32))
    logger = logger_for(folder, is_visit=True)
    options = _noting_choice(episodes, listed, options | {"tag": tag, "state": state})
    plan = _Plan(_as_policy(policy, True), logger, options, max_steps, None, takeover)
    return plan.run(make_env, listed, len(listed), workers=1)


def _as_starts(starts: int | Iterable[int] | Episode | Iterable[Episode]) -> list[Start]:
    if isinstance(starts, int | numbers.Number | str):
        return list(range(whole_number("starts", starts)))
    listed: list[Any] = [starts] if isinstance(starts, Episode) else list(starts)
    if not listed:
        raise InputError("There are no episodes to run again. Loosen the filter.")
    if isinstance(listed[0], Episode | Recording):
        return list(Recording.join(listed))
    return [whole_number("A seed", seed, least=0) for seed in listed]


def _noting_choice(source: object, starts: list[Start], options: dict[str, Any]) -> dict[str, Any]:
    """Add to the metadata whether the starts were chosen by their outcome.

    ``compare`` needs to know that, and sees only the new episodes.
    """
    if not (originals := [start for start in starts if isinstance(start, Episode)]):
        return options
    episodes = source if isinstance(source, Recording) else Recording.join(originals)
    is_chosen = episodes._may_be_by_outcome and were_chosen_by_outcome(episodes, "success")
    return options | {"metadata": {**(options.get("metadata") or {}), CHOSEN: is_chosen}}


def _means(episodes: Recording) -> dict[str, float]:
    columns = {name: episodes.values(name) for name in ("return", "length")}
    for name, at_any_step in (("success_rate", False), ("success_once_rate", True)):
        if (successes := query.successes(places_of(episodes), at_any_step)) is not None:
            columns[name] = np.nan_to_num(successes)
    return {name: float(values.mean()) for name, values in columns.items()}


@dataclass(frozen=True)
class _Plan:
    """What all the episodes of one call have in common.

    If ``training_step`` is None, each episode gets that of its original. The policy takes over at
    the step ``takeover``.
    """

    policy: Policy
    logger: LoggerLike
    options: dict[str, Any]
    max_steps: int
    training_step: int | None
    takeover: int

    def run(
        self, env: str | MakeEnv | None, starts: Sequence[Start], part_size: int, workers: int
    ) -> Recording:
        self._check(env, starts)
        call, numbered = uuid.uuid4().hex[:16], list[tuple[int, Any]](enumerate(starts))
        tasks: list[Task] = []
        # Episodes share a part only if one env can run them all.
        for _, group in itertools.groupby(
            numbered, lambda pair: (pair[0] // part_size, None if env else recipe_of(pair[1]))
        ):
            part = list(group)
            metadata = {"evaluation": call, "evaluation_part": len(tasks)}
            tasks.append(partial(self._run_part, self._env_maker(env, part[0][1]), part, metadata))
        with progress_bar("Evaluating") as report:
            done = itertools.count(1)

            def on_episode() -> None:
                report(next(done), len(starts))

            if workers > 1 and len(tasks) > 1:
                _run_in_workers(tasks, workers, on_episode)
            else:
                for task in tasks:
                    task(on_episode)
        client = as_client(self.logger, "log_scalar")
        recording = open_recording(
            client._run_dir().recording(client._full_name(self.options["tag"]))
        )
        new = recording.where(f'metadata.evaluation = "{call}"').sort("metadata.evaluation_part")
        new._may_be_by_outcome = False
        return new

    def _check(self, env: object, starts: Sequence[Start]) -> None:
        whole_number("max_steps", self.max_steps)
        if not self.options.get("episodes", True):
            raise InputError("The episodes that are stored are the result. Drop episodes=False.")
        if not (env is None or isinstance(env, str) or (callable(env) and not is_torchrl(env))):
            raise InputError(f"env must be an id, or a function that makes one, got {env!r:.100}.")
        for start in starts:
            if not isinstance(start, Episode):
                if env is None:
                    raise InputError("Seeds don't say which env they are for. Pass its id.")
                continue
            script, step = Script(start), self.takeover
            script.require_steps(checked_state(self.options.get("state")))
            if script.steps[0] or not script.starts_at_reset:
                raise InputError(f"The start of episode {script.name} was not stored.")
            if step and not (script.is_whole and script.actions(0) and step < script.steps[-1]):
                raise InputError(
                    f"step={step} needs every action of an episode that is longer than that, and "
                    f"{script.name} is shorter, thinned, or stored without actions. Leave it out."
                )
            if env is None:
                recipe = script.require_recipe()
                recipes.check(recipe, recipes.registered_spec(recipe), True, script.start)

    def _env_maker(self, env: str | MakeEnv | None, first: Any) -> MakeEnv:
        """A function that makes the env. It has the spec, since a worker may not know the id."""
        mode = "rgb_array" if self.options.get("video") else None
        if isinstance(env, str):
            spec = env if ":" in env else gymnasium.registry.get(env, env)
            make = partial(gymnasium.make, spec)
            return partial(make, render_mode=mode) if mode else make
        if env is not None:
            return env
        recipe = Script(first).require_recipe()
        if names := [w["name"] for w in recipe["wrappers"] if "Normalize" in w["name"]]:
            raise ReplayError(
                f"{' and '.join(names)} would start with no statistics, so the policy would not "
                "see or earn what it did in training. Pass make_env=, or to evaluate a function "
                "that makes the env, and load the statistics there."
            )
        return partial(recipes.build, recipe, recipes.registered_spec(recipe), True, mode)

    def _run_part(
        self,
        make_env: MakeEnv,
        starts: list[tuple[int, Start]],
        metadata: dict[str, object],
        on_episode: Callable[[], object],
    ) -> None:
        step = self.training_step or 0
        with _seeded(starts[0][0]):
            env = make_env()
        try:
            if driver_for(env).is_batch:
                raise InputError("make_env must make a single env, not a batch.")
            if self.policy.takes_tensordicts and is_gymnasium(env):
                from torchrl.envs import GymWrapper

                with _seeded(0):
                    env = GymWrapper(env)
            options = {"video": False, **_options_of_original(starts[0][1], env), **self.options}
            options["metadata"] = {**(options.get("metadata") or {}), **metadata}
            options["if_exists"] = "resume"  # Each call has metadata of its own.
            if "start_step" not in options:
                options.setdefault("global_step", lambda: step)
            env = record(env, self.logger, **options)
            for number, start in starts:
                if self.training_step is None and isinstance(start, Episode):
                    step = start.global_step
                seed = start.seed if isinstance(start, Episode) else start
                seeded = _seeded(number if seed is None else seed)
                with seeded, self.policy.acting(is_torchrl(env)) as act:
                    driver = self._begin(env, start)
                    for _ in range(self.max_steps):
                        driver.step(act(driver.result))
                        if driver.is_over:
                            break
                on_episode()
        finally:
            env.close()

    def _begin(self, env: Any, start: Start) -> Driver:
        if not isinstance(start, Episode):
            (driver := driver_for(env)).reset_with_seed(start)
            return driver
        player = Player(env, Script(start), self.options.get("state"))
        player.go_to(0)
        label(env, original=start.id, original_return=start.total_reward)
        for _ in range(self.takeover if self.takeover >= 0 else start.length + self.takeover):
            player.step()
        return player.driver


def _options_of_original(first: Start, env: object) -> dict[str, Any]:
    """The options that give new episodes the ``names`` and ``info_keys`` of the original."""
    if not isinstance(first, Episode):
        return {}
    header = first.provenance
    names = {key: texts for key, texts in header.get("names", {}).items() if key in first}
    if is_torchrl(env):  # Its outputs are all stored.
        return {"names": names}
    return {"names": names, "info_keys": [tuple(key) for key in header.get("info_keys", ())]}


def _run_in_workers(tasks: Sequence[Task], count: int, on_episode: Callable[[], object]) -> None:
    """Run the tasks in ``count`` processes, which need no ``if __name__ == "__main__"``."""
    try:
        shares = [cloudpickle.dumps(tasks[at::count]) for at in range(min(count, len(tasks)))]
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"With workers=, the policy and the env's function go to other processes, but they "
            f"cannot be pickled: {error}. Have them refer to no live env, or drop workers=."
        ) from error
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, pipe = [sys.executable, "-P", "-c", _WORKER], subprocess.PIPE
    children = [subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables) for _ in shares]

    def follow(child: subprocess.Popen[bytes], share: bytes) -> None:
        assert child.stdin is not None and child.stdout is not None
        with child:
            child.stdin.write(share)
            child.stdin.close()
            while (sign := child.stdout.read(1)) == _EPISODE:
                on_episode()
            if sign == _ERROR:
                raise pickle.load(child.stdout)
        if child.returncode:
            raise RecordkitError(f"A worker of the evaluation ended with code {child.returncode}.")

    with ThreadPoolExecutor(len(children)) as threads:
        try:
            pairs = zip(children, shares, strict=True)
            for followed in as_completed([threads.submit(follow, *pair) for pair in pairs]):
                followed.result()
        finally:
            for child in children:
                child.terminate()


def _work(descriptor: int) -> None:
    """A worker's whole life: run the tasks on its standard input, and reply to ``descriptor``."""
    replies = os.fdopen(descriptor, "wb", buffering=0)
    forks.in_child(replies.close)
    try:
        for task in pickle.loads(sys.stdin.buffer.read()):
            task(lambda: replies.write(_EPISODE))
    except Exception as error:
        # The user's own error may not unpickle.
        wrapped = RecordkitError(f"A worker raised {error!r}")
        sent = error if isinstance(error, InputError) else wrapped
        sent.add_note(traceback.format_exc())
        replies.write(_ERROR + pickle.dumps(sent))
