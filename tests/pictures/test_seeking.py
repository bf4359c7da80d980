"""Any frame of a clip can be read alone, also with B-frames and after a kill."""

import shutil

import numpy as np
import pytest

from recordkit.pictures.clip import Clip, Seeker
from recordkit.pictures.encoder import Encoding, open_mp4
from tests.support.painted import HEIGHT, WIDTH, paint, read


@pytest.mark.parametrize("preset", [None, "medium"])
def test_seeking(tmp_path, preset):
    whole, killed = tmp_path / "whole.mp4", tmp_path / "killed.mp4"
    encoding = Encoding(preset=preset, options=(("g", "20"),))
    writer = open_mp4(whole, (HEIGHT, WIDTH), 30, encoding, threads=1)
    shown = [(0, *divmod(index, 15)) for index in range(150)]
    for each in shown:
        writer.write(paint(*each).numpy())
    shutil.copy(whole, killed)  # What the disk holds before close is what a kill leaves.
    writer.close()
    for path, at_least in ((whole, 150), (killed, 75)):
        clip = Clip(path, 30)
        found = [read(frame) for frame in clip.frames()]
        assert len(found) >= at_least and found[:at_least] == shown[:at_least]
        seeker = Seeker(clip)
        for index in np.random.default_rng(0).permutation(at_least).tolist():
            assert read(seeker.frame(index)) == shown[index], (path.name, index)
