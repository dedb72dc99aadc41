from pathlib import Path

import numpy as np

from common.written import listing_writes
from formats.images import write_image
from formats.labels import write_masks
from formats.record import Scene, Track


def test_masks_of_frames_that_became_unknown_are_removed_unless_edited(capsys):
    mask = np.eye(4, dtype=bool)

    def write(frames):
        track = Track(np.array(frames), np.array(frames), lambda _: mask, mask.shape)
        with listing_writes(Path("out")):
            write_masks(Scene("s", {}, {"1": {"exo": track}}), Path("out"))

    write([0, 1, 2, 3])
    folder = Path("out/masks/s/exo-1")
    write_image(folder / "00002.png", ~mask)
    write([0, 3])
    assert sorted(path.stem for path in folder.iterdir()) == ["00000", "00002", "00003"]
    assert "00002.png" in capsys.readouterr().out
