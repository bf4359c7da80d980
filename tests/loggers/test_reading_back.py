"""Scalar files and event files that a crash, a spreadsheet or a restart has changed."""

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from recordkit import CSVLogger, FormatError, RecordkitWarning, open_run


def points(run_dir, name):
    return list(zip(*(column.tolist() for column in open_run(run_dir).scalars(name)), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0,0.5\r\n2000,-1.25\r\n",
        "My run\n\nstep;value\n0;0,5\n;\n2000;-1,25",
        '"0","0.5",\n"2,001","-1.25",\n'.replace("2,001", "2000"),
        "0\t5.00E-01\n2.00E+03\t-1.25\n",
        "0;0,5\n2000,-1.25\n",
        "Schrittzähler\n0;0,5\n2000;-1,25\n".encode("cp1252"),
        "value,step\n0.5,0\n-1.25,2000\n",
        "Wall time,Step,Value\n1.7e9,0,0.5\n1.8e9,2000,-1.25\n",
        ",step,value\n0,0,0.5\n1,2000,-1.25\n",
        "note,author,step,value\ngood; so far,me,0,0.5\n,,2000,-1.25",
        "My run\nloss;Step\n0,5;0\n-1,25;2000\n",
    ],
)
def test_scalars_saved_again_by_a_spreadsheet(logger, text):
    (logger.run_dir / "scalars/x.csv").write_bytes(
        text if isinstance(text, bytes) else text.encode()
    )
    assert [each.tolist() for each in open_run(logger.run_dir).scalars("x")] == [
        [0, 2000],
        [0.5, -1.25],
    ]
    for value in (7, 8):
        logger.close()
        logger = CSVLogger("run", logger.run_dir.parent)
        logger.log_scalar("x", value)
    assert points(logger.run_dir, "x") == [(0, 0.5), (2000, -1.25), (2001, 7), (2002, 8)]


@pytest.mark.parametrize("row", ['5,"1,234"', "1.5,2", "1,2,3", "1,#REF!", '"1,000",2'])
def test_ambiguous_scalars_are_refused(logger, row):
    (logger.run_dir / "scalars/x.csv").write_text(f"0,1\n{row}\n")
    with pytest.raises(FormatError, match=r"Line 2 of .*x\.csv"):
        open_run(logger.run_dir).scalars("x")


def test_a_damaged_first_row_is_not_taken_for_a_header(logger):
    (logger.run_dir / "scalars/x.csv").write_text("#REF!,1\n1,2\n")
    with pytest.raises(FormatError, match="Line 1"):
        open_run(logger.run_dir).scalars("x")


@pytest.mark.parametrize(
    "tail", [b"10000,4", b"10000,475.2", b"100", b"10000,47\0\0\0", b"\0" * 4096]
)
def test_a_row_that_a_crash_has_cut(logger, tail):
    logger.log_scalar("x", 0.5, 9000), logger.close()
    with (logger.run_dir / "scalars/x.csv").open("ab") as file:
        file.write(tail)
    with pytest.warns(RecordkitWarning, match="cut short"):
        assert points(logger.run_dir, "x") == [(9000, 0.5)]
    with CSVLogger("run", logger.run_dir.parent) as resumed:
        resumed.log_scalar("x", 1, 10000)
    assert points(logger.run_dir, "x") == [(9000, 0.5), (10000, 1)]


@pytest.mark.parametrize(
    "text", ["0,.5\n1,2", "0,0.5\r\n1,2", "0,0.5\r1,2", "step,value\n0,0.5\n1,2"]
)
def test_a_file_saved_by_hand_without_its_last_newline(logger, text):
    logger.log_scalar("x", 0.5), logger.close()
    (logger.run_dir / "scalars/x.csv").write_bytes(text.encode())
    assert points(logger.run_dir, "x") == [(0, 0.5), (1, 2)]
    CSVLogger("run", logger.run_dir.parent).log_scalar("x", 3)
    assert points(logger.run_dir, "x") == [(0, 0.5), (1, 2), (2, 3)]


def test_a_closed_runs_file_that_is_cut_anywhere_gives_no_wrong_value(logger):
    logger.log_scalar("x", 0.5, 9), logger.log_scalar("x", 8.5e-05, 10), logger.close()
    path = logger.run_dir / "scalars/x.csv"
    whole = path.read_bytes()
    assert whole == b"9,0.5\n10,8.5e-05\n"
    for size in range(7, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.warns(RecordkitWarning, match=r"x\.csv is damaged"):
            assert points(logger.run_dir, "x") == [(9, 0.5)]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ("0,0.5\n1,2\n".encode("utf-16"), "Save it as CSV in UTF-8"),
        ("0,0.5\n1,2\n".encode("utf-16") + b"\n2,3.0\n", "Save it as CSV in UTF-8"),
        (b"step,loss,time\n0,0.5,7\n", "Line 1 .* one column step and one value"),
        (b"value,step\n0,5,7\n", "Line 2"),
        (b"time,step,value\n3,7\n", "Line 2"),
    ],
)
def test_a_file_whose_meaning_is_in_doubt_is_refused(logger, data, problem):
    (logger.run_dir / "scalars/x.csv").write_bytes(data)
    with pytest.raises(FormatError, match=problem):
        points(logger.run_dir, "x")


def test_what_tensorboards_purge_step_abandons_is_left_out(tmp_path):
    def attempt(number, steps, names, **options):
        with SummaryWriter(tmp_path, **options) as writer:
            for step in steps:
                writer.add_histogram("h", np.full(3, number), step)
                for name in names:
                    writer.add_scalar(name, number, step)
        [written] = tmp_path.glob("events*")
        return written.rename(tmp_path / f"{number}.tfevents")

    first = attempt(1, (1000, 1700, 4000), ["loss", "eval"])
    assert points(tmp_path, "eval") == [(1000, 1), (1700, 1), (4000, 1)]
    second = attempt(2, (1800,), ["loss"], purge_step=1700)
    for _ in ("in two files", "in one"):
        assert points(tmp_path, "loss") == [(1000, 1), (1800, 2)]
        assert points(tmp_path, "eval") == [(1000, 1)]
        assert [step for step, _ in open_run(tmp_path).histograms("h")] == [1000, 1800]
        if second.exists():
            first.write_bytes(first.read_bytes() + second.read_bytes()), second.unlink()
