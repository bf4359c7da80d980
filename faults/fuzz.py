"""Fuzzes the recording reader or the queries under a memory cap: each must give data or its own error.

python -m faults.fuzz files|video|queries [SECONDS]
"""

import functools
import operator
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np
from zlib_ng.zlib_ng import crc32

with atheris.instrument_imports(include=["recordkit"]):
    from recordkit.errors import FormatError, InputError
    from recordkit.reading.query import names, syntax
    from recordkit.reading.recording import open_recording
    from recordkit.reading.verify import verify
    from recordkit.store import format as fmt
    from recordkit.store import mapping

RECORDING = "v2" if sys.argv[1] == "video" else "v1/episodes/episodes"
[GOLDEN] = (Path(__file__).parent.parent / "tests/golden" / RECORDING).iterdir()
FILES = {path.name: path.read_bytes() for path in sorted(GOLDEN.iterdir())}
# The structure is in these, so they are chosen more often.
NAMES = [*FILES, *[fmt.KEYS, fmt.HEADER, "starts.bin", "steps.bin", "ends.bin"] * 6]
TOKENS = [
    b"0",
    b"1",
    b"7",
    b"-1",
    b"1e9",
    b"99999999999",
    b"null",
    b"true",
    b"[]",
    b"{}",
    b'""',
    b"[[0]]",
]


ON_DISK = {}


def mutate(choices, data):
    at, kind = choices.ConsumeIntInRange(0, len(data)), choices.ConsumeIntInRange(0, 4)
    if kind == 0:
        return data[:at]
    if kind < 3 and (colon := data.find(b":", at)) > 0:  # Another JSON value in place of one.
        end = min(
            (i for c in (b',"', b"}", b",\n") if (i := data.find(c, colon)) > 0), default=colon
        )
        return data[: colon + 1] + choices.PickValueInList(TOKENS) + data[end:]
    new = choices.ConsumeBytes(choices.ConsumeIntInRange(1, 8))
    return data[:at] + new + data[at + len(new) :]


def read_everything(folder):
    recording = open_recording(folder)
    recording.summary(), recording.sort(), verify(folder)
    for block in recording.blocks():
        [block[key] for key in recording.schema], block.steps
    for episode in recording:
        repr(episode), episode.returns, episode.reason, episode.steps, episode.thinned
        for key in episode.keys():  # noqa: SIM118
            episode[key], episode.read(key, -1)


def one_shard(data):
    choices, files = atheris.FuzzedDataProvider(data), dict(FILES)
    is_resigned = choices.ConsumeIntInRange(0, 7) > 0
    for _ in range(choices.ConsumeIntInRange(1, 4)):
        name = choices.PickValueInList(NAMES)
        files[name] = mutate(choices, files[name])
    if is_resigned:  # Else nearly every input would stop at a checksum.
        listed = {n: [len(d), crc32(d)] for n, d in files.items() if n != fmt.COMMITS}
        files[fmt.COMMITS] = fmt.commit_line({"closed": True, "files": listed})
    mapping.shared.cache_clear()
    for name, content in files.items():
        if ON_DISK.get(name) is not content:
            (SHARD / name).unlink(missing_ok=True), (SHARD / name).write_bytes(content)
    ON_DISK.update(files)
    try:
        read_everything(SHARD.parent)
    except FormatError:
        return


WORDS = [
    "(",
    ")",
    "[",
    "]",
    ",",
    ":",
    "0",
    "1",
    "-1",
    "1e999",
    "nan",
    "'a'",
    "`",
    "and",
    "or",
    "not",
    "<",
    ">=",
    "=",
    "!=",
    "+",
    "-",
    "*",
    "/",
    "label.a",
    "metadata.a",
]
WORDS += [f"{name}(" for name in syntax.FUNCTIONS] + [*names.FIELDS, "id", "success", "open"]


def one_query(data):
    """Mostly the language's own words, since random bytes would stop at the first character."""
    words = [WORDS[byte % len(WORDS)] + " " if byte > 127 else chr(byte) for byte in data]
    query = "".join(words)
    for call in (EPISODES.where, EPISODES.sort, EPISODES[0].first_step):
        try:
            call(query)
        except InputError as error:
            assert 0 <= error.position <= len(query)


@functools.cache
def stop_tracing_arrays():
    """Atheris never frees the result of a comparison that it traces, so arrays would fill the cap."""
    traced = atheris._trace_cmp
    comparisons = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)

    def compare(left, right, which, *rest):
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            return comparisons[which](left, right)
        return traced(left, right, which, *rest)

    atheris._trace_cmp = compare


def one_input(data):
    stop_tracing_arrays()  # Not sooner, since atheris.Fuzz() puts its own tracer in place.
    TARGET(data)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    SHARD = Path(tempfile.gettempdir(), "recordkit-fuzz", "0.shard")
    shutil.rmtree(SHARD, ignore_errors=True), SHARD.mkdir(parents=True)
    EPISODES = open_recording(GOLDEN.parent)
    WORDS += ["/".join(key) for key in EPISODES.schema]
    TARGET = {"files": one_shard, "video": one_shard, "queries": one_query}[sys.argv[1]]
    seconds = sys.argv[2] if sys.argv[2:] else 600
    limits = [
        f"-max_total_time={seconds}",
        "-rss_limit_mb=1024",
        "-timeout=5",
        "-max_len=96",
        "-len_control=0",
    ]
    atheris.Setup([sys.argv[0], *limits, f"-artifact_prefix={SHARD.parent}-"], one_input)
    atheris.Fuzz()
