"""The public surface, which api.txt lists so that every change to it shows in a diff.

``python -m tests.product.test_api`` rewrites the list. A break also needs a line in CHANGELOG.md.
"""

import inspect
import re
import typing
from pathlib import Path

import gymnasium
import torchrl.envs
import torchrl.record
import typer.main

import recordkit
import recordkit.gym
from recordkit.cli import app
from recordkit.envs import options as keywords
from tests.support.processes import ROOT

LISTED = Path(__file__).with_name("api.txt")
NAMES = {name: getattr(recordkit, name) for name in recordkit.__all__}
NAMES |= {f"gym.{name}": getattr(recordkit.gym, name) for name in recordkit.gym.__all__}
NAMES["sb3.Callback"] = recordkit.sb3.Callback
# Users are handed these, and never make them.
HANDED = "Recording Summary Episode Run Block Camera Clip Divergence KeyInfo ModelWatch Outcome"
HANDED += " Comparison Pairs Reason Rate"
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


def options_of(parameter):
    """The name of the ``TypedDict`` that declares a function's ``**options``."""
    found = re.fullmatch(r"Unpack\[(?:\w+\.)?(\w+)\]", str(parameter.annotation))
    return found and found[1]


def spelled(name, thing):
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return name
    parameters = [
        each.replace(annotation=each.empty, name=options_of(each) or each.name)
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
    for name, options in sorted(vars(keywords).items()):
        if typing.is_typeddict(options) and name.endswith("Options"):
            yield from (f"{name} {option}" for option in sorted(options.__annotations__))
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        words = ("|".join(each.opts + each.secondary_opts) for each in command.params)
        yield " ".join(["recordkit", name, *words])


def test_the_surface_is_the_one_listed():
    assert list(surface()) == LISTED.read_text().splitlines()


def test_a_name_that_is_not_public_is_an_attribute_error():
    for package in (recordkit, recordkit.loggers):
        assert not hasattr(package, "NoSuchLogger")
    assert not hasattr(recordkit.loggers, "errors")
    assert dir(recordkit) == sorted(recordkit.__all__)


def test_everything_public_is_in_the_manual():
    manual = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    known = set(
        re.findall(r"\w+", " ".join(re.findall(r"```.*?```|``.+?``|`[^`]+`", manual, re.DOTALL)))
    )
    known |= {name for kind in INHERITED for name in dir(kind)}
    public = {name.rpartition(".")[2] for name in NAMES} | set(HANDED.split())
    for kind in filter(inspect.isclass, (NAMES | RETURNED).values()):
        public.update(members(kind))
    assert not public - known


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in surface()))
