"""Recorders made of plain lists, written from the manual, to compare the product with.

They are told what an env really did. An observation is ``(env, episode, step)``, which is also what
its picture shows.
"""

from dataclasses import dataclass, field

from recordkit import Every, Keep

# A tile that the manual leaves open: that of a sub-env which reset itself before it was drawn.
ANY = "any"


@dataclass
class Step:
    row: int
    index: int
    before: tuple | None
    after: tuple
    reward: float
    done: bool


@dataclass
class Episode:
    env: int
    number: int
    from_reset: bool
    reset_row: int
    steps: list = field(default_factory=list)
    end: str = "open"
    by_reset: bool = False
    is_kept: bool = True
    has_fired: bool = False

    @property
    def length(self):
        return len(self.steps)

    @property
    def total_reward(self):
        return sum(step.reward for step in self.steps)


class Watcher:
    """Follows the episodes of some sub-envs. ``sees_resets`` is false for masks on a device."""

    def __init__(self, count, sees_resets=True, **options):
        self.options = options
        self.count, self.sees_resets = count, sees_resets
        self.envs = options.get("envs") or list(range(count))
        self.skip, self.lookback = options.get("skip", 1), options.get("lookback")
        self.when, self.max_frames = options.get("when"), options.get("max_frames")
        self.in_stretches = bool(self.max_frames) and getattr(self.when, "kind", "") == "steps"
        self.by_turns = self.when is not None and not self.in_stretches
        self.tick = self.rows = 0
        self.is_paused = False
        self.episodes, self.ranking = [], []
        self.open = dict.fromkeys(self.envs)
        self.latest = dict.fromkeys(self.envs)
        self.is_whole = dict.fromkeys(self.envs, False)
        self.has_stepped = dict.fromkeys(self.envs, True)
        self.is_due = dict.fromkeys(self.envs, True)
        self.number = dict.fromkeys(self.envs, -1)
        self.reset_tick = dict.fromkeys(self.envs, -1)
        self.reset_row = dict.fromkeys(self.envs, 0)
        self.next_turn = dict.fromkeys(self.envs, 0)
        self.saved_until = dict.fromkeys(self.envs, 0)

    def take_turn(self, env):
        self.number[env] += 1
        when = self.when
        if not self.by_turns:
            return
        if not isinstance(when, Every):
            self.is_due[env] = when(self.number[env])
        elif when.kind == "episodes":
            self.is_due[env] = self.number[env] % when.interval == 0
        else:
            self.is_due[env] = self.tick >= self.next_turn[env]
            if self.is_due[env]:
                self.next_turn[env] = (self.tick // when.interval + 1) * when.interval

    def end(self, env, how, by_reset=False):
        episode, self.open[env] = self.open[env], None
        if episode is None or not self.is_due[env]:
            return
        episode.end, episode.by_reset = how, by_reset
        keep = self.options.get("keep")
        if isinstance(keep, Keep):
            sign = 1 if keep.kind == "best" else -1
            score = sign * episode.total_reward
            episode.is_kept = sum(other >= score for other in self.ranking) < keep.k
            self.ranking.append(score)
        elif keep:
            episode.is_kept = keep(episode)

    def reset(self, observations):
        envs = [env for env in self.envs if env in observations]
        for env in envs:
            self.end(env, "cut", by_reset=True)
            self.latest[env], self.is_whole[env] = observations[env], True
            self.reset_tick[env], self.reset_row[env] = self.tick, self.rows
            if self.by_turns and self.sees_resets and self.has_stepped[env]:
                self.take_turn(env)
            self.has_stepped[env] = False
        self.on_reset(envs)

    def step(self, results, shown):
        """``results`` has (observation, reward, done) by sub-env; ``shown`` has every picture."""
        is_watched = not self.is_paused
        if self.in_stretches:
            phase = self.tick % self.when.interval
            is_watched &= phase < self.max_frames * self.skip
            if phase == 0:
                self.gap()
        if not is_watched:
            self.gap()
        taken, before = {}, dict(self.latest)
        has_row = is_watched and (not self.sees_resets or any(self.is_due.values()))
        for env in (env for env in self.envs if env in results):
            after, reward, done = results[env]
            if is_watched and self.open[env] is None:
                if not (self.by_turns and self.sees_resets):
                    self.take_turn(env)
                self.open[env] = Episode(
                    env, self.number[env], self.is_whole[env], self.reset_row[env]
                )
                self.episodes += [self.open[env]] if self.is_due[env] else []
            if is_watched:
                episode = self.open[env]
                step = Step(self.rows, episode.length, self.latest[env], after, reward, done)
                episode.steps.append(step)
                if self.is_due[env]:
                    taken[env] = episode
                if done:
                    self.end(env, "terminated")
            self.latest[env], self.is_whole[env], self.has_stepped[env] = after, False, True
        self.tick, self.rows = self.tick + 1, self.rows + has_row
        self.on_step(taken, before, shown)
        if not is_watched:
            self.gap()
        trigger = self.options.get("trigger")
        for env, episode in taken.items():
            if callable(trigger) and not episode.has_fired and trigger(episode.steps[-1].reward):
                episode.has_fired = True
                self.save(env)

    def lose_step(self, observations=None):
        """The env stepped unseen. Its next observations are known if the loop hands them back."""
        self.gap()
        self.tick += 1
        self.gap()
        for env in self.envs:
            self.latest[env] = observations and observations[env]
            self.has_stepped[env] = True

    def gap(self):
        for env in self.envs:
            self.end(env, "cut")
            self.is_whole[env] = self.reset_tick[env] == self.tick
        self.on_gap()

    def pause(self):
        self.is_paused = True
        self.gap()

    def resume(self):
        self.is_paused = False

    def trigger(self):
        for env in self.envs:
            self.save(env)

    def save(self, env):
        start = max(self.rows - self.lookback, self.saved_until[env])
        self.saved_until[env] = self.rows
        pieces = [
            (episode, [step for step in episode.steps if step.row >= start])
            for episode in self.episodes
            if episode.env == env
        ]
        self.on_save(env, [piece for piece in pieces if piece[1]], start)

    def close(self):
        self.gap()

    def dump(self):
        pass

    def on_reset(self, envs):
        pass

    def on_step(self, taken, before, shown):
        pass

    def on_gap(self):
        pass


class NaiveStats(Watcher):
    def logged(self, cut):
        return sorted(
            (each.length, each.total_reward)
            for each in self.episodes
            if each.from_reset and cut == (each.end == "cut") and (each.by_reset or not cut)
        )


class NaiveEpisodes(Watcher):
    def __init__(self, count, **options):
        super().__init__(count, **options)
        self.saved = []

    def describe(self, episode, steps, last_row=None):
        kept = [s for s in steps if s.index % self.skip == 0 or s.done or s.row == last_row]
        return kept and {
            "env": episode.env,
            "number": episode.number,
            "from_reset": episode.from_reset,
            "end": "cut" if episode.end == "open" else episode.end,
            "length": episode.length,
            "total_reward": episode.total_reward,
            "steps": [(s.index, s.before, s.after, s.reward) for s in kept],
        }

    def on_save(self, env, pieces, start):
        self.saved += [self.describe(*piece, last_row=self.rows - 1) for piece in pieces]

    def stored(self, env):
        kept = [self.describe(each, each.steps) for each in self.episodes if each.is_kept]
        return [
            each for each in (self.saved if self.lookback else kept) if each and each["env"] == env
        ]


class Film:
    """The clips of one sub-env, or of a grid."""

    def __init__(self, envs):
        self.envs = envs
        self.clips, self.frames = [], []
        self.steps, self.has_gap = 0, False
        self.reset_tick = self.unkept = self.episode = None


class NaiveClips(Watcher):
    """With ``lacks_terminal``, the env resets itself before it shows the terminal frame."""

    def __init__(self, count, lacks_terminal=False, is_rendered=False, **options):
        super().__init__(count, **options)
        self.lacks_terminal, self.is_rendered = lacks_terminal, is_rendered
        chooses_episodes = self.by_turns or options.get("keep") or self.lookback
        self.is_grid = options.get("make_grid", not chooses_episodes)
        self.dump_on_reset = options.get("dump_on_reset", True)
        groups = [self.envs] if self.is_grid else [[env] for env in self.envs]
        self.films = [Film(envs) for envs in groups]

    def add(self, film, frame):
        if None not in frame and len(film.frames) < (self.max_frames or 10**9):
            film.frames.append(frame)

    def add_last(self, film):
        if film.unkept is not None:
            self.add(film, film.unkept)
        film.unkept = None

    def deliver(self, film):
        self.add_last(film)
        if film.frames and film.episode.is_kept:
            film.clips.append(film.frames)
        film.frames = []

    def on_reset(self, envs):
        for film in self.films:
            if set(film.envs) <= set(envs):
                self.add_last(film)
                if self.dump_on_reset and not self.in_stretches:
                    self.deliver(film)
                film.reset_tick, film.steps = self.tick, 0
            elif self.is_rendered and self.sees_resets and film.unkept:
                # A grid's last frame is rendered only when its clip ends.
                film.unkept = [
                    ANY if env in envs else tile
                    for env, tile in zip(film.envs, film.unkept, strict=True)
                ]

    def on_step(self, taken, before, shown):
        for film in self.films:
            episodes = [taken[env] for env in film.envs if env in taken]
            if self.lookback or not episodes:
                continue
            film.episode = episodes[0]
            part_frames = self.options.get("part_frames", 1000)
            if len(film.envs) > 1 and self.dump_on_reset and len(film.frames) >= part_frames:
                film.unkept = None
                self.deliver(film)
            all_are_fresh = all(self.reset_tick[env] == self.tick - 1 for env in film.envs)
            if film.reset_tick is not None or (film.has_gap and all_are_fresh):
                self.add(film, [before[env] for env in film.envs])
            film.reset_tick, film.has_gap = None, False
            done = [each.env for each in episodes if each.steps[-1].done]
            frame = [
                ANY if self.lacks_terminal and env in done else shown[env] for env in film.envs
            ]
            self.add_step(film, frame, len(done) == len(film.envs))

    def add_step(self, film, frame, is_done):
        film.steps = 0 if is_done else film.steps + 1
        if is_done and self.lacks_terminal:
            film.unkept = None if self.is_rendered else film.unkept
            self.add_last(film)
        elif is_done or film.steps % self.skip == 0 or not film.frames:
            film.unkept = None
            self.add(film, frame)
        else:
            film.unkept = frame
        if is_done and self.options.get("dump_on_done"):
            self.deliver(film)

    def on_gap(self):
        for film in self.films:
            self.add_last(film)
            if self.dump_on_reset:
                self.deliver(film)
            film.steps, film.has_gap = 0, True
            film.reset_tick = film.reset_tick if film.reset_tick == self.tick else None

    def lose_step(self, observations=None):
        """A frame that was left out cannot be rendered any more, once the env has moved on."""
        for film in self.films:
            if self.is_rendered and self.sees_resets:
                film.unkept = None
        super().lose_step(observations)

    def on_save(self, env, pieces, start):
        [film] = [film for film in self.films if film.envs == [env]]
        for episode, steps in pieces:
            self.add_last(film)
            if episode.from_reset and steps[0].index == 0 and episode.reset_row >= start:
                self.add(film, [steps[0].before])
            for step in steps:
                film.episode, film.steps = episode, step.index
                self.add_step(film, [step.after], step.done)
        self.deliver(film)

    def dump(self):
        for film in self.films:
            if not self.options.get("keep") or film.episode is None or film.episode.end != "open":
                self.deliver(film)

    def close(self):
        super().close()
        for film in self.films:
            self.deliver(film)
