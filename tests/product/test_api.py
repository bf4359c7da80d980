"""The public surface. Every line of api.txt is a promise: add to it, but take nothing away."""

import dataclasses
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
from recordkit.envs.parts import RunOptions
from tests.support.processes import ROOT

NAMES = {name: getattr(recordkit, name) for name in recordkit.__all__}
NAMES |= {f"gym.{name}": getattr(recordkit.gym, name) for name in recordkit.gym.__all__}
# Users are handed these, and never make them.
HANDED = "Recording Summary Episode Run Block Camera Clip Divergence KeyInfo ModelWatch Outcome"
RETURNED = {f"<{name}>": NAMES.pop(name) for name in HANDED.split()}
INHERITED = (
    torchrl.envs.Transform,
    torchrl.envs.EnvBase,
    torchrl.record.CSVLogger,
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
    for option in dataclasses.fields(RunOptions):
        yield f"record option {option.name}={option.default!r}"
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        words = ("|".join(each.opts + each.secondary_opts) for each in command.params)
        yield " ".join(["recordkit", name, *words])


def test_the_surface_is_the_one_promised():
    """A call that has gained arguments has a line for each form that it was released in."""
    now, promised = list(surface()), Path(__file__).with_name("api.txt").read_text().splitlines()
    assert [line for line in now if line not in promised] == []
    by_name = {line.partition("(")[0]: line for line in now}
    for line in promised:
        if line.startswith("recordkit "):  # A command may gain options.
            assert any(f"{each} ".startswith(f"{line} ") for each in now), line
        else:
            assert line in now or still_takes(by_name[line.partition("(")[0]], line), line


def still_takes(new, old):
    """Whether every call of the old form means the same in the new one."""
    (new_front, new_rest), (old_front, old_rest) = (arguments(line) for line in (new, old))
    added = [*new_front[len(old_front) :], *(set(new_rest) - set(old_rest))]
    keeps = new_front[: len(old_front)] == old_front and set(old_rest) <= set(new_rest)
    return keeps and all("=" in each or each.startswith("*") for each in added)


def arguments(line):
    """Those that may be given by position, and the others. What ``**`` is called doesn't matter."""
    listed = re.sub(r"\*\*\w+", "**", line.partition("(")[2][:-1])
    words = re.split(r", (?=[\w*/]+(?:=|,|$))", listed) if listed else []
    split = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
    return words[:split], [word for word in words[split:] if word != "*"]


def test_a_changed_call_is_noticed():
    assert still_takes("f(a, b=1, c=2, *, e=1, d=(), **kwargs)", "f(a, b=1, *, d=(), **options)")
    for new in ("f(a, b=2, *, d=())", "f(b=1, *, d=())", "f(a, b=1)", "f(a, b=1, *, d=(), e)"):
        assert not still_takes(new, "f(a, b=1, *, d=())")


def test_everything_public_is_in_the_manual():
    manual = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    known = set(
        re.findall(r"\w+", " ".join(re.findall(r"```.*?```|``.+?``|`[^`]+`", manual, re.DOTALL)))
    )
    known |= {name for kind in INHERITED for name in dir(kind)}
    public = {name.removeprefix("gym.") for name in NAMES} | set(HANDED.split())
    for kind in filter(inspect.isclass, (NAMES | RETURNED).values()):
        public.update(members(kind))
    assert not public - known
