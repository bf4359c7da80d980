"""Any mix of options and calls gives what a recorder made of lists gives."""

import os
import random
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import Transform, step_mdp

from recordkit import (
    CSVLogger,
    EpisodeStats,
    Every,
    Keep,
    LoopRecorder,
    TensorDictRecorder,
    VideoRecorder,
    open_run,
    record,
)
from recordkit.gym import RecordEpisodes, RecordStats, RecordVideo
from tests.support.devices import imitated_device
from tests.support.gym_painted import GymPainted, vector
from tests.support.naive import ANY, NaiveClips, NaiveEpisodes, NaiveStats
from tests.support.painted import Painted, Rendered, clips, read, read_grid, wrap

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*lack their terminal frames", "ignore:A step or reset did not finish"
)
# SEEDS=2000 makes a longer search.
SEEDS = int(os.environ.get("SEEDS", 25))
MOVES = ["step"] * 16 + ["part", "part", "reset", "reset", "dump", "trigger", "lose", "fail"]
MOVES += ["pause", "resume", "resume"]


class BackgroundError(Exception):
    pass


class Truth:
    """Works out what the painted env does, and tells the naive recorders."""

    def __init__(self, lengths, naives):
        self.lengths, self.naives = lengths, naives
        self.envs = list(range(len(lengths)))
        self.shown = {env: (env, -1, 0) for env in self.envs}

    def reset(self, envs, is_seen=True):
        self.shown = self.shown | {env: (env, self.shown[env][1] + 1, 0) for env in envs}
        for naive in self.naives if is_seen and envs else ():
            naive.reset({env: self.shown[env] for env in envs})

    def step(self, envs, restarted=(), is_seen=True):
        """Returns the sub-envs that are done. Those in ``restarted`` reset instead of stepping."""
        moved = {env: (env, self.shown[env][1], self.shown[env][2] + 1) for env in envs}
        self.shown = self.shown | moved
        shown = self.shown | {env: (env, self.shown[env][1] + 1, 0) for env in restarted}
        results = {e: (o, o[2] / 2 + e, o[2] >= self.lengths[e]) for e, o in moved.items()}
        for naive in self.naives if is_seen else ():
            naive.step(results, shown)
        self.reset(restarted, is_seen)
        return [env for env in envs if results[env][2]]

    def lose_step(self, observations=None):
        for naive in self.naives:
            naive.lose_step(observations)


def retried(call, *args, **kwargs):
    """An error from the background comes before the env moves, so the call can be made again."""
    while True:
        try:
            return call(*args, **kwargs)
        except BackgroundError:
            pass


class Trap(Transform):
    """Interrupts a step that the env has taken, before any recorder sees it."""

    def __init__(self):
        super().__init__()
        self.caught = []
        self.is_set = False

    def _step(self, step_input, output):
        if self.is_set:
            self.is_set = False
            self.caught.append(output)
            raise KeyboardInterrupt
        return output


def for_one_line(options, count):
    """The options of three recorders, as ``record`` takes them."""
    video = {"when": None, "overlay": False, "envs": list(range(count))} | options[0]
    return video | {"tag": "eval", "episode_envs": options[1].get("envs")}


class TorchRLLoop:
    is_one_recorder = False

    def __init__(self, mode, truth, is_rendered, logger, options):
        self.truth, self.is_native = truth, mode == "native"
        lengths = truth.lengths[0] if mode == "single" else truth.lengths
        base = (Rendered if is_rendered else Painted)(lengths, native=self.is_native)
        self.trap, self.lost_at = Trap(), None
        self.attach(base, logger, options)
        self.state = retried(self.env.reset)
        truth.reset(truth.envs)

    def attach(self, base, logger, options):
        self.recorders = [
            VideoRecorder(logger, "eval", **options[0]),
            TensorDictRecorder(logger, tag="eval", **options[1]),
            EpisodeStats(logger, "eval", **options[2]),
        ]
        self.env = wrap(base, self.trap, *self.recorders)

    def mask(self, envs):
        return torch.tensor([env in envs for env in self.truth.envs]).reshape(self.env.batch_size)

    def reset(self, envs):
        if envs:
            mask = self.mask(envs)[..., None]
            self.state = retried(lambda: self.env.reset(self.state.clone().set("_reset", mask)))
            self.truth.reset(envs)
            if envs == self.truth.envs:
                self.lost_at = None
            self.doubt()

    def doubt(self):
        """After a lost step, what the next is given is not taken for the truth. A render is."""
        for naive in self.truth.naives:
            if naive.tick == self.lost_at and not getattr(naive, "is_rendered", False):
                naive.latest = dict.fromkeys(naive.envs)

    def step(self, envs):
        def given():
            return self.env.rand_action(self.state.clone())

        if self.is_native:
            self.state = retried(lambda: self.env.step_and_maybe_reset(given()))[1]
            self.truth.reset(self.truth.step(self.truth.envs))
        elif envs:
            partial = {} if envs == self.truth.envs else {"_step": self.mask(envs)}
            step = retried(lambda: self.env.step(given().update(partial)))
            self.state = step_mdp(step.exclude("_step"))
            self.reset(self.truth.step(envs))

    def lose(self):
        self.trap.is_set = True
        with pytest.raises(KeyboardInterrupt):
            retried(lambda: self.env.step(self.env.rand_action(self.state.clone())))
        self.state = self.trap.caught.pop().exclude("reward")
        done = self.truth.step(self.truth.envs, is_seen=False)
        if self.is_native:
            self.truth.reset(done, is_seen=False)
        self.truth.lose_step(self.truth.shown)
        self.lost_at = self.truth.naives[0].tick
        self.doubt()
        if not self.is_native:
            self.reset(done)


class TorchRLOneLine(TorchRLLoop):
    is_one_recorder = True

    def attach(self, base, logger, options):
        keywords = for_one_line(options, len(self.truth.envs))
        self.env = record(wrap(base, self.trap), logger, **keywords)
        self.recorders = [self.env] * 3


class GymLoop:
    is_one_recorder = False

    def __init__(self, mode, truth, is_rendered, logger, options):
        self.truth, self.mode, self.restarting = truth, mode, []
        if mode == "single":
            self.base = GymPainted(truth.lengths[0], has_pixels=not is_rendered)
        else:
            self.base = vector(mode, truth.lengths, has_pixels=not is_rendered)
        self.attach(logger, options)
        self.action = 0 if mode == "single" else np.zeros(len(truth.envs), np.int64)
        self.is_blind = False
        self.reset(truth.envs)

    def attach(self, logger, options):
        video = RecordVideo(self.base, logger, "eval", **options[0])
        stats = RecordStats(video, logger, "eval", **options[2])
        self.env = RecordEpisodes(stats, logger, tag="eval", **options[1])
        self.recorders = [video, self.env, stats]

    def reset(self, envs):
        if not envs:
            return
        mask = np.isin(self.truth.envs, envs)
        retried(lambda: self.env.reset(options=None if mask.all() else {"reset_mask": mask}))
        self.restarting = [env for env in self.restarting if env not in envs]
        self.is_blind &= not mask.all()
        self.truth.reset(envs)
        for naive in self.truth.naives:  # Even a partial reset returns every observation.
            naive.latest = {env: self.truth.shown[env] for env in naive.envs}

    def step(self, envs):
        retried(self.env.step, self.action)
        self.follow(is_seen=not self.is_blind, returned=True)

    def follow(self, is_seen, returned):
        truth, restarted = self.truth, self.restarting
        done = truth.step([e for e in truth.envs if e not in restarted], restarted, is_seen)
        if self.mode == "SAME_STEP":
            truth.reset(done, is_seen)
        if not is_seen:
            truth.lose_step(truth.shown if returned else None)
        # After an interrupted step, nothing says which sub-envs the next one resets.
        self.is_blind = self.mode == "NEXT_STEP" and not returned
        if self.mode == "NEXT_STEP":
            self.restarting = done
        elif self.mode != "SAME_STEP":
            self.reset(done)

    def lose(self):
        if self.restarting == self.truth.envs:
            return

        def step(action):
            del self.base.step
            self.base.step(action)
            raise KeyboardInterrupt

        self.base.step = step
        with pytest.raises(KeyboardInterrupt):
            retried(self.env.step, self.action)
        self.follow(is_seen=False, returned=False)


class GymOneLine(GymLoop):
    is_one_recorder = True

    def attach(self, logger, options):
        self.env = record(self.base, logger, **for_one_line(options, len(self.truth.envs)))
        self.recorders = [self.env] * 3


class OwnLoop(GymLoop):
    """It tells a ``LoopRecorder`` of each call, which raises only once it has the values."""

    is_one_recorder = True

    def attach(self, logger, options):
        count = len(self.truth.envs)
        autoreset = {"single": None, "DISABLED": "none"}.get(self.mode, self.mode.lower())
        keywords = for_one_line(options, count)
        recorder = LoopRecorder(
            logger, None if self.mode == "single" else count, autoreset, **keywords
        )
        self.recorders = [recorder] * 3

        def reset(options):
            mask = options and options["reset_mask"]
            observation, _ = self.base.reset(options=options)
            with suppress(BackgroundError):
                recorder.reset(observation, mask)

        def step(action):
            observation, reward, terminated, truncated, info = self.base.step(action)
            final = info.get("final_obs")
            with suppress(BackgroundError):
                recorder.step(action, observation, reward, terminated, truncated, final)

        self.env = SimpleNamespace(reset=reset, step=step, close=recorder.close)

    def lose(self):
        """A recorder that the loop calls cannot know of a step that it was not told of."""


def choose_options(draw, count, is_video):
    options = {"skip": draw.choice([1, 1, 2, 3])}
    if count > 1 and draw.random() < 0.4:
        options["envs"] = draw.sample(range(count), draw.randint(1, count))
    schedule = draw.choice([None, None, None, "episodes", "steps", "function", "stretches"])
    options |= {
        "episodes": {"when": Every.episodes(2)},
        "steps": {"when": Every.steps(7)},
        "function": {"when": lambda number: number % 3 > 0},
        "stretches": {"when": Every.steps(draw.choice([4, 9])), "max_frames": draw.randint(1, 4)},
    }.get(schedule, {})
    rule = draw.choice([None, None, None, "keep", "lookback"]) if schedule != "stretches" else None
    if rule == "keep":
        options["keep"] = draw.choice([Keep.best(2), Keep.worst(2), lambda e: e.length % 2 == 0])
    elif rule == "lookback":
        options["lookback"] = draw.randint(1, 8)
        options["trigger"] = draw.choice(["manual", lambda reward: reward >= 2.5])
    if is_video and rule != "lookback" and schedule not in ("steps", "stretches"):
        options |= draw.choice([{}, {}, {"max_frames": 3}])
    if is_video and rule != "lookback":
        options |= draw.choice([{}, {}, {"dump_on_done": True}, {"make_grid": False}])
    if is_video and rule is None:
        options |= draw.choice([{}, {}, {"dump_on_reset": False}, {"part_frames": 4}])
    if draw.random() < 0.5:
        options["buffer_bytes"] = draw.choice([150_000, 400_000])
    return options


def for_the_product(options, failures):
    """``global_step`` raises for each entry of ``failures``, and a trigger gets a tensordict."""

    def global_step():
        if failures:
            raise failures.pop()
        return 0

    changed = {} if failures is None else {"global_step": global_step}
    if callable(trigger := options.get("trigger")):
        changed["trigger"] = lambda step: trigger(step["next", "reward"])
    return options | changed


def observations(episode, key):
    name = (
        "observation"
        if ("next", "observation") in episode or "observation" in episode
        else "pixels"
    )
    if (*key, name) not in episode:
        return [None] * len(episode.steps)
    values, present = np.ma.getdata(episode[*key, name]), episode.present((*key, name))
    convert = read if name == "pixels" else lambda row: tuple(row.tolist())
    return [convert(row) if has else None for row, has in zip(values, present, strict=True)]


def described(episode):
    fields = "env", "number", "from_reset", "end", "length", "total_reward"
    columns = (
        episode.steps.tolist(),
        observations(episode, ()),
        observations(episode, ("next",)),
        episode["next", "reward"][:, 0].tolist(),
    )
    return {name: getattr(episode, name) for name in fields} | {
        "steps": list(zip(*columns, strict=True))
    }


def assert_episodes(run, naive, is_native):
    stored = run.recordings("eval") if run.names("recordings") else []
    for env in range(naive.count):
        actual, expected = (
            [described(episode) for episode in stored if episode.env == env],
            naive.stored(env),
        )
        for episode, other in zip(actual, expected, strict=False):
            if (
                is_native and episode["end"] == "terminated"
            ):  # The env never shows this observation.
                assert episode["steps"][-1][2] is None
                index, before, _, reward = episode["steps"][-1]
                episode["steps"][-1] = (index, before, other["steps"][-1][2], reward)
        assert actual == expected


def assert_clips(logger, naive):
    for film in naive.films:
        name = "eval" if naive.is_grid or naive.count == 1 else f"eval_env{film.envs[0]}"
        run = open_run(logger.run_dir)
        order = sorted(run.names("clips"))
        actual = clips(logger, name, read_grid) if name in order else []
        actual = [[tiles[: len(film.envs)] for tiles in clip] for clip in actual]
        for clip, expected in zip(actual, film.clips, strict=False):
            for tiles, frame in zip(clip, expected, strict=False):
                tiles[:] = [ANY if b == ANY else a for a, b in zip(tiles, frame, strict=True)]
        assert actual == film.clips


@contextmanager
def told_on_failure(story):
    try:
        yield
    except BaseException as error:
        error.add_note("; ".join(story))
        raise


def compare(seed, loop_kind, mode, is_rendered, on_device):
    draw = random.Random(f"{seed} {mode} {is_rendered} {on_device}")
    lengths = [draw.randint(1, 7) for _ in range(1 if mode == "single" else draw.randint(2, 4))]
    count, sees_resets = len(lengths), not (on_device and mode == "native")
    options = [choose_options(draw, count, is_video) for is_video in (True, False)]
    options.append({"envs": options[1].get("envs")})
    if loop_kind.is_one_recorder:  # Only the video is thinned, and statistics are of all.
        options[1:] = [options[2], {}]
    if is_rendered and not sees_resets and getattr(options[0].get("when"), "kind", "") == "steps":
        options[0] = {"when": options[0]["when"], "max_frames": 2}
    lacks_terminal = mode == "native" or (mode == "SAME_STEP" and is_rendered)
    naives = [
        NaiveClips(count, lacks_terminal, is_rendered, sees_resets=sees_resets, **options[0]),
        NaiveEpisodes(count, sees_resets=sees_resets, **options[1]),
        NaiveStats(count, **options[2]),
    ]
    truth, failures = Truth(lengths, naives), draw.choice([None, []])
    # A clip that a lost step cuts short has its last frame if that was rendered for another clip.
    depends_on_luck = is_rendered and len(naives[0].films) > 1 and naives[0].skip > 1
    story = [f"seed {seed}: lengths {lengths}, options {options}"]
    with (
        told_on_failure(story),
        tempfile.TemporaryDirectory() as folder,
        CSVLogger("run", folder, "memmap") as logger,
    ):
        keywords = [for_the_product(option_set, failures) for option_set in options]
        loop = loop_kind(mode, truth, is_rendered, logger, keywords)
        for move in draw.choices(MOVES, k=draw.randint(5, 60)):
            some = [env for env in truth.envs if draw.random() < 0.5]
            which = draw.randrange(3)
            story.append(f"{move} {some if move in ('part', 'reset') else which}")
            if move in ("step", "part"):
                loop.step(truth.envs if move == "step" else some)
            elif move == "reset":
                loop.reset(some)
            elif move == "lose":
                if not depends_on_luck:
                    loop.lose()
            elif move == "fail" and failures is not None:
                failures.append(BackgroundError())
            elif move != "fail":
                reached = naives if loop.is_one_recorder else [naives[which]]
                reached = [naive for naive in reached if move != "trigger" or naive.lookback]
                if reached:
                    retried(getattr(loop.recorders[which], move))
                for naive in reached:
                    getattr(naive, move)()
                if move == "pause" and loop_kind is OwnLoop:
                    loop.step(truth.envs)  # Only from here on has it a frame to resume a clip from.
        retried(loop.recorders[0].dump)  # TorchRL closes its env before the last frame is drawn.
        naives[0].dump()
        retried(loop.recorders[0].pause)
        retried(loop.env.close)
        for naive in naives:
            naive.close()
        run = open_run(logger.run_dir)
        assert_episodes(run, naives[1], mode == "native")
        assert_clips(logger, naives[0])
        for prefix, cut in (("eval", False), ("eval/cut", True)):
            names = [f"{prefix}/{name}" for name in ("length", "return")]
            curves = (run.scalars(name)[1].tolist() for name in names if name in run.names())
            assert sorted(zip(*curves, strict=True)) == naives[2].logged(cut)


GYM_MODES = ["single", *gymnasium.vector.AutoresetMode.__members__]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("is_rendered", [False, True])
@pytest.mark.parametrize("mode", ["single", "batch", "native"])
@pytest.mark.parametrize("loop_kind", [TorchRLLoop, TorchRLOneLine])
def test_torchrl(loop_kind, mode, is_rendered, on_device):
    with imitated_device() if on_device else nullcontext():
        for seed in range(SEEDS):
            compare(seed, loop_kind, mode, is_rendered, on_device)


@pytest.mark.parametrize("is_rendered", [False, True])
@pytest.mark.parametrize("mode", GYM_MODES)
@pytest.mark.parametrize("loop_kind", [GymLoop, GymOneLine])
def test_gymnasium(loop_kind, mode, is_rendered):
    for seed in range(2 * SEEDS):
        compare(seed, loop_kind, mode, is_rendered, on_device=False)


@pytest.mark.parametrize("mode", GYM_MODES)
def test_loop_recorder(mode):
    for seed in range(2 * SEEDS):
        compare(seed, OwnLoop, mode, is_rendered=False, on_device=False)
