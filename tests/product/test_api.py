"""The public surface. Every line of api.txt is a promise: add to it, but take nothing away."""

import inspect
import re
from pathlib import Path

import gymnasium
import torchrl.envs
import torchrl.record
import typer.main

import recordkit
import recordkit.gym
from recordkit.cli import app
from recordkit.reading.episode import Episode
from recordkit.reading.recording import Recording, Summary
from recordkit.reading.run import Run
from tests.support.processes import ROOT

NAMES = {name: getattr(recordkit, name) for name in recordkit.__all__}
NAMES |= {f"gym.{name}": getattr(recordkit.gym, name) for name in recordkit.gym.__all__}
# Users get these from open_recording and open_run, and never make them.
RETURNED = {f"<{kind.__name__}>": kind for kind in (Recording, Summary, Episode, Run)}
INHERITED = (
    torchrl.envs.Transform,
    torchrl.envs.EnvBase,
    torchrl.record.CSVLogger,
    torchrl.record.ProcessLogger,
    gymnasium.Wrapper,
)


def members(kind):
    ours = [each for each in kind.__mro__ if each.__module__.startswith("recordkit")]
    return sorted({name for each in ours for name in vars(each) if not name.startswith("_")})


def spelled(name, thing):
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return name
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(thing).parameters.values()
        if each.name != "self"
    ]
    return re.sub(r"<function .*? at \w+>", "...", f"{name}{inspect.Signature(parameters)}")


def surface():
    for name, thing in sorted(NAMES.items()) + list(RETURNED.items()):
        if not inspect.isclass(thing):
            yield spelled(name, thing)
            continue
        yield name if name in RETURNED else spelled(name, thing.__init__)
        is_backend = recordkit.Logger in thing.__mro__[1:]
        for member in members(thing):
            if not (is_backend and hasattr(recordkit.Logger, member)):
                yield spelled(f"{name}.{member}", getattr(thing, member))
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        words = ("|".join(each.opts + each.secondary_opts) for each in command.params)
        yield " ".join(["recordkit", name, *words])


def test_the_surface_is_the_one_promised():
    assert list(surface()) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_everything_public_is_in_the_manual():
    manual = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    known = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))))
    known |= {name for kind in INHERITED for name in dir(kind)}
    public = {name.removeprefix("gym.") for name in NAMES}
    for kind in filter(inspect.isclass, (NAMES | RETURNED).values()):
        public.update(members(kind))
    assert not public - known
