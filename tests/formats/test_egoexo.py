"""The edges of the benchmarks' files, on a download of one take with tiny videos."""

import errno
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from miniatures import dump, lz_compress

from common.errors import Unreadable, UserError
from formats import egoexo, rle
from formats.images import write_image
from formats.splits import describe, read_split, small_copies
from formats.video import write_video

ROOT = Path("download")
VIDEOS = ROOT / "takes/cooking/frame_aligned_videos"
EGO = "aria01_214-1"
MASK = np.arange(16 * 24).reshape(16, 24) % 7 == 0
COUNTS = rle.encode(MASK)["counts"]
MISSING = object()


def present(entry):
    return {key: value for key, value in entry.items() if value is not MISSING}


def video(path, frames=31):
    with write_video(path, 30) as append:
        for _ in range(frames):
            append(np.full((16, 24, 3), 100, np.uint8))


def track(shown=(0, 30), annotated=(0, 30), **changes):
    mask = present({"height": 16, "width": 24, "encodedMask": lz_compress(COUNTS)} | changes)
    return present({"annotation": dict.fromkeys(shown, mask), "annotated_frames": annotated})


def read(exo=None, ego=None, **changes):
    objects = {"bowl_0": {EGO: ego or track(), "cam01": exo or track()}}
    take = present({"take_name": "cooking", "object_masks": objects} | changes)
    dump(ROOT / "annotations/relations_val.json", {"annotations": {"uid": take}})
    return read_split(ROOT, "val")


def exo_track(split):
    [scene] = split.scenes
    return scene.tracks["bowl_0"]["cam01"]


@pytest.fixture
def videos(own_directory):
    video(VIDEOS / f"{EGO}.mp4")
    shutil.copy(VIDEOS / f"{EGO}.mp4", VIDEOS / "cam01.mp4")


@pytest.mark.parametrize("data", [ROOT, ROOT / "takes"])
def test_videos_without_annotations_say_how_to_get_them(videos, data):
    with pytest.raises(UserError, match="--parts annotations`, without --benchmarks"):
        read_split(data, "train")


def test_a_passing_read_error_is_named_and_then_forgotten(videos, monkeypatch):
    def fails(path, *_, **__):
        raise av.error.OSError(errno.EIO, "Input/output error", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(av, "open", fails)
        assert read().skipped == {"uid": "unreadable: cooking/cam01.mp4"}
    assert len(read().scenes) == 1
    monkeypatch.setattr(av, "open", fails)
    assert len(read().scenes) == 1  # what was measured is kept


def test_small_copies_are_counted(videos):
    assert describe(read()) == "val (1 scenes)" and not small_copies(read())
    video(VIDEOS / "downscaled/448/cam01.mp4")
    assert not small_copies(read())
    (VIDEOS / "cam01.mp4").write_bytes(b"cut short")
    assert small_copies(read()) == {"uid": ["cam01"]}
    assert describe(read()) == "val (1 scenes, 1 of them with 448-pixel copies)"


@pytest.mark.parametrize("past", [31, 60, 900])
def test_a_label_past_the_videos_end_is_dropped_and_its_take_kept(videos, past):
    assert exo_track(read(track(annotated=(0, 30, past)))).known.tolist() == [0, 30]


def test_a_label_past_the_end_that_the_benchmark_scores_costs_only_its_frame(videos):
    frames = (0, 30, 60)
    split = read(track(annotated=frames), ego=track(frames, frames))
    assert exo_track(split).knows(60)
    view = split.scenes[0].views["cam01"]
    assert view(30).shape == (16, 24, 3)
    with pytest.raises(Unreadable, match="frame 60"):
        view(60)


def test_a_video_that_ends_well_before_its_masks_is_truncated(videos):
    frames = (0, 30, 60, 90)
    assert read(track(frames, frames)).skipped == {"uid": "truncated: cooking/cam01.mp4"}


def test_a_frame_that_another_worker_has_just_stored_is_read(videos, monkeypatch):
    def refused(path, pixels):
        raise PermissionError(errno.EACCES, "Access is denied")

    def beaten_to_it(path, pixels):
        write_image(path, pixels)
        refused(path, pixels)

    view = read().scenes[0].views["cam01"]
    monkeypatch.setattr(egoexo, "write_image", beaten_to_it)
    assert view(0).mean() == pytest.approx(100, abs=3)
    monkeypatch.setattr(egoexo, "write_image", refused)
    with pytest.raises(PermissionError):
        view(30)


def test_numbers_saved_as_text_or_floats_keep_their_values(videos):
    ours = exo_track(read(track(annotated=["0", "30.0"], height="16.00", width=24.0)))
    assert ours.shape == (16, 24) and ours.known.tolist() == [0, 30]
    assert np.array_equal(ours.mask(30), MASK)


@pytest.mark.parametrize("annotated", [None, MISSING])
def test_without_annotated_frames_the_masks_frames_are_known(videos, annotated):
    assert exo_track(read(track(annotated=annotated))).known.tolist() == [0, 30]


@pytest.mark.parametrize(
    "changes, why",
    [
        ({"exo": track(height=None)}, "height is None"),
        ({"exo": track(width=0)}, "width is 0"),
        ({"exo": track(width=MISSING)}, "'width' is missing"),
        ({"exo": track(encodedMask=MISSING)}, "no encodedMask"),
        ({"exo": track(encodedMask=7)}, "encodedMask is 7"),
        ({"exo": track(annotated="30")}, "annotated_frames is '30'"),
        ({"exo": track(annotated=[0, None])}, "frame is None"),
        ({"exo": track(annotated=[-30])}, "frame is -30"),
        ({"exo": track(annotated=[10**30])}, "frame is 1000"),
        ({"take_name": None}, "take_name is None"),
    ],
)
def test_a_bad_field_is_named_in_one_line(changes, why):
    with pytest.raises(UserError, match=f"relations_val.json is not in .*{why}.*get it again$"):
        read(**changes)


def test_a_list_of_takes_must_hold_their_names():
    dump(Path("split.json"), {"val": [{"take_uid": "uid"}]})
    with pytest.raises(UserError, match='no "val" list'):
        egoexo.listed_takes(Path("split.json"), "val")


def truth(annotated=(0,), **changes):
    mask = {"size": [16, 24], "counts": COUNTS} | changes
    take = {"masks": {"bowl_0": {"cam01": {"0": mask}}}}
    take["annotated_frames"] = annotated and {"bowl_0": {"cam01": annotated}}
    dump(Path("truth.json"), {"annotations": {"uid": take}})
    return exo_track(egoexo.read_truth(Path("truth.json")))


def test_a_true_mask_that_was_lost_is_unknown():
    lost = truth(counts=None)
    assert not lost.shows(0) and not lost.knows(0)


@pytest.mark.parametrize(
    "changes, why", [({"size": "1624"}, "size is '1624'"), ({"annotated": None}, "no annotated")]
)
def test_a_truth_that_would_mislead_is_refused(changes, why):
    with pytest.raises(UserError, match=why):
        truth(**changes)


def handal(size=(16, 24), counts=COUNTS, **changes):
    write_image(Path("handal/a.jpg"), np.zeros((16, 24, 3), np.uint8))
    objects = [{"segmentation": {"size": size, "counts": counts}}]
    pair = {"first_frame_image": "a.jpg", "image": "a.jpg", "video_name": "mugs"}
    pair |= {"first_frame_anns": objects, "anns": objects}
    dump(Path("handal/handal_test_visual.json"), [present(pair | changes)])
    return read_split(Path("handal"), "test").scenes[0]


@pytest.mark.parametrize("counts", [COUNTS, rle.parse_counts(COUNTS).tolist()], ids=type)
@pytest.mark.parametrize("size", [["16", "24"], [16.0, 24.0]])
def test_handals_sizes_may_be_text_or_floats(size, counts):
    scene = handal(size, counts, video_name=None)
    ours = scene.tracks["0"]["target"]
    assert ours.shape == (16, 24) and np.array_equal(ours.mask(0), MASK) and scene.scenario == ""


@pytest.mark.parametrize(
    "changes, why",
    [
        ({"size": [None, 24]}, "height is None"),
        ({"counts": None}, "counts is None"),
        ({"image": None}, "image is None"),
        ({"anns": MISSING}, "'anns' is missing"),
    ],
)
def test_a_bad_field_of_handal_is_named_in_one_line(changes, why):
    with pytest.raises(UserError, match=f"not a HANDAL-X list .*{why}"):
        handal(**changes)
