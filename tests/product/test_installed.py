"""The package as users get it: built, and installed outside the checkout."""

import importlib.metadata as metadata
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import urllib.request
import venv
import zipfile
from functools import cache
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.processes import ROOT


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    shutil.copytree(
        ROOT / "recordkit", folder / "repo/recordkit", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "repo")
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "x"],
    ):
        call("git", *command, cwd=folder / "repo")
    call(sys.executable, "-m", "build", "--outdir", folder, cwd=folder / "repo")
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+{(folder / 'repo').as_uri()}",
    }


def test_the_wheel_and_the_sdist_ship_the_stub_and_the_sdist_the_changelog(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel, tarfile.open(sources["sdist"]) as sdist:
        assert {"recordkit/__init__.pyi", "recordkit/py.typed"} <= set(wheel.namelist())
        paths = {name.partition("/")[2] for name in sdist.getnames()}
        assert {"recordkit/__init__.pyi", "CHANGELOG.md"} <= paths


@cache
def installed_paths(name):
    """The files and folders that a distribution has directly in site-packages."""
    found = metadata.distribution(name)
    tops = {path.parts[0] for path in found.files} - {"..", "__pycache__"}
    return [found.locate_file(top) for top in tops]


def link_requirements(requirements, extra, target, seen):
    """Give an env exactly the declared dependencies, as links, since torch is too large to copy."""
    for each in map(Requirement, requirements or ()):
        if each.marker is None or each.marker.evaluate({"extra": extra}):
            found = metadata.distribution(each.name)
            for path in installed_paths(each.name):
                if not (target / path.name).exists():
                    (target / path.name).symlink_to(path)
            for inner in {"", *each.extras}:
                if (found.name, inner) not in seen:
                    seen.add((found.name, inner))
                    link_requirements(found.requires, inner, target, seen)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_needs_only_the_core_and_the_viewer_finds_its_files(sources, kind, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "env/bin/python",
        "install",
        "--no-deps",
        sources[kind],
        cwd=tmp_path,
    )
    [installed] = metadata.distributions(path=[str(packages)])
    assert (packages / "recordkit/py.typed").exists()
    link_requirements(installed.requires, "", packages, set())
    command = tmp_path / "env/bin/recordkit"
    assert "cartpole_0.mp4" in call(command, "demo", "--episodes", 1, cwd=tmp_path)
    refused = subprocess.run(
        [command, "view", "runs"], cwd=tmp_path, capture_output=True, text=True
    )
    assert refused.returncode == 2 and 'pip install ".[viewer]"' in refused.stderr
    link_requirements(installed.requires, "viewer", packages, set())
    with subprocess.Popen(
        [command, "view", "runs", "--no-browser", "--port", "0"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = server.stdout.readline().split()[3]
            for name in ("", "app.js", "style.css"):
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    url.replace("/?", f"/{name}?")
                ) as response:
                    assert (
                        response.read()
                        == (ROOT / "recordkit/page/static" / (name or "index.html")).read_bytes()
                    )
        finally:
            server.kill()
