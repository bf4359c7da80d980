"""The examples, the demo, and the code in the manual."""

import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from recordkit import compare, open_run
from recordkit.reading.likeness import first_difference
from tests.support.backends import read_tensorboard
from tests.support.manual import run_page
from tests.support.painted import decode
from tests.support.processes import ROOT, cli, python, python_with_torchrl


def example(name, folder, *args):
    source = (ROOT / "examples" / name).read_text()
    run = python_with_torchrl if "from torchrl" in source else python
    return run(source, folder, *args).stdout


def figure(output, label):
    return re.search(rf"{label}: (\S+)", output)[1]


def test_ppo_learns_the_same_with_and_without_recording_and_can_be_cloned(tmp_path):
    recorded = example("ppo.py", tmp_path, "--frames", 10_000)
    plain = example("ppo.py", tmp_path, "--frames", 10_000, "--no-recording")
    assert figure(recorded, "Weights") == figure(plain, "Weights")
    assert float(figure(recorded, "Mean return")) > 100  # A random policy gets about 22.
    run = open_run(tmp_path / "runs/ppo")
    assert (
        run.recordings("train").summary()["length"].sum()
        == run.scalars("collector/frames")[0][-1]
        == 10_000
    )
    assert {"train", "eval/film", "eval/actions"} <= set(run.names("clips"))
    board = read_tensorboard(SimpleNamespace(run_dir=run.path / "tb"))
    assert len(board.scalars["train/return"]) == len(run.scalars("train/return")[0]) > 50
    assert len(board.videos["train"]) == len(run.clips("train")) >= 2
    assert float(figure(example("cloning.py", tmp_path), "Mean return")) > 100


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("parallel_envs.py", "200 steps from 2 workers"),
        ("monitored_collector.py", "4000]"),
        ("gpu_env.py", "'frames': 4000"),
    ],
)
def test_example(tmp_path, name, expected):
    assert expected in example(name, tmp_path)


def test_the_story(tmp_path):
    output = example("story.py", tmp_path, "--steps", 32_768, "--starts", 30)
    run = open_run(tmp_path / "runs/story")
    assert (
        [step for step, _ in run.restarts]
        == [int(figure(output, "Stopped after step"))]
        == [16_384]
    )
    assert (figure(output, "Its status"), run.status) == ("killed", "finished")
    early, late = run.recordings("early"), run.recordings("late")
    assert figure(output, "Verdict") == compare(early, late).verdict and len(late) == 30
    assert decode(run.path / "pair.mp4")[0].shape[1] > 1200
    assert run.dropped and 30_000 < run.scalars("train/return")[0][-1] <= 32_768
    trained, crash = run.recordings("train"), decode(run.path / "crash.mp4")
    assert not run.names("clips") and len(crash) > 60 and (crash[0] != crash[-1]).any()
    retried = run.recordings("retried")
    assert len(retried) == 20
    for each in retried:
        original = trained[each.labels["original"]]
        assert first_difference(original, each).step >= original.length - 60
    good = trained.where("good")
    assert np.load(run.path / "good.npz")["action"].size == good.values("length").sum()
    assert len(run.recordings("cloned")) == len(good[:10]) >= 5


def test_the_demo(tmp_path):
    result = cli("demo", "--episodes", 2, cwd=tmp_path)
    run = open_run(tmp_path / "runs/demo")
    lengths = [each.length for each in run.recordings("cartpole")]
    assert [len(decode(clip.path)) - 1 for _, clip in run.clips("cartpole")] == lengths and len(
        lengths
    ) == 2
    assert result.stdout.rstrip().endswith(f"recordkit view {run.path}")


PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_code_in_the_manual_runs(page, tmp_path):
    run_page(page, tmp_path)


def test_the_notebook_is_the_tutorial_and_runs_in_a_real_kernel(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    script = runpy.run_path(ROOT / "scripts/build_docs.py")
    notebook = nbformat.read(script["NOTEBOOK"], 4)
    assert notebook.cells == script["tutorial_notebook"]().cells
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    nbclient.execute(notebook, cwd=tmp_path, startup_timeout=300)
    *_, verdict, player = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert "Better" in "".join(output.get("text", "") for output in verdict)
    assert "<video" in player[-1].data["text/html"]


def test_every_public_name_is_in_the_api_page():
    import recordkit
    import recordkit.gym

    text = (ROOT / "docs/api.md").read_text()
    assert not [
        name
        for name in [*recordkit.__all__, *recordkit.gym.__all__]
        if not re.search(rf"[`.]{name}\b", text)
    ]
