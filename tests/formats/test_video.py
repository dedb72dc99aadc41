from pathlib import Path

import av
import numpy as np
import pytest
from conftest import USER_FILES
from helpers import USER_FILES_EXPECTED
from torch.utils.data import DataLoader, Dataset

from common.errors import UserError
from formats import video
from formats.frames import open_frames
from formats.video import Video, write_video
from formats.video_index import index_from_header

CLIPS = {name: facts for name, facts in USER_FILES_EXPECTED.items() if "first_index" in facts}
PATCHES = [
    (200, 40, 40),
    (40, 180, 60),
    (40, 60, 200),
    (224, 172, 140),
    (24, 24, 24),
    (232, 232, 232),
]


def cell(frame, row, column):
    """The test clips are drawn on a grid of 8 rows and 16 columns."""
    return frame[int(row * frame.shape[0] / 8), int(column * frame.shape[1] / 16)].astype(int)


def number_shown(frame):
    return sum(
        int(cell(frame, 1.5, column + 0.5).mean() > 128) << 13 - column for column in range(2, 14)
    )


@pytest.mark.parametrize("name", CLIPS)
def test_the_right_frame_in_order_and_at_random(name):
    facts, frames = CLIPS[name], open_frames(USER_FILES / name)
    assert len(frames) == facts["frames"]
    order = [*range(len(frames)), *np.random.default_rng(0).permutation(len(frames))[:45]]
    assert [number_shown(frames[i]) - facts["first_index"] for i in order] == order
    first = frames[0]
    assert first.shape == (facts["height"], facts["width"], 3)
    assert np.abs(np.array([cell(first, 7.5, 3 + 2 * i) for i in range(6)]) - PATCHES).max() <= 4
    if "fps" in facts:
        times = facts.get("times_s") or np.arange(len(frames)) / facts["fps"]
        np.testing.assert_allclose(frames.times, times, atol=2e-3)


class Numbers(Dataset):
    def __init__(self, clips):
        self.clips = clips

    def __getitem__(self, key):
        return number_shown(self.clips[key[0]][key[1]])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_the_right_frames_after_their_parent_has_read_some(context):
    numbers, rng = (
        Numbers({name: open_frames(USER_FILES / name) for name in CLIPS}),
        np.random.default_rng(0),
    )
    keys = [(name, int(i)) for name in CLIPS for i in rng.integers(CLIPS[name]["frames"], size=4)]
    expected = [CLIPS[name]["first_index"] + i for name, i in keys]
    assert [numbers[key] for key in keys[::-4]] == expected[::-4]
    loader = DataLoader(
        numbers, None, sampler=keys, num_workers=2, multiprocessing_context=context, timeout=120
    )
    assert list(loader) == expected


@pytest.mark.parametrize("name", ["truncated_faststart", "truncated_no_index"])
def test_a_short_file_is_refused(name):
    with pytest.raises(UserError, match="cut short"):
        len(Video(USER_FILES / f"videos/{name}.mp4"))


def test_a_short_matroska_file_is_refused():
    whole = (USER_FILES / "videos/h264.mkv").read_bytes()
    Path("short.mkv").write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(UserError, match="cut short"):
        len(Video(Path("short.mkv")))


def test_a_camcorders_transport_stream():
    with av.open(USER_FILES / "videos/h264_open_gop.mp4") as source, av.open("clip.ts", "w") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                out.mux(packet)
    clip, order = Video(Path("clip.ts")), np.random.default_rng(0).permutation(90).tolist()
    assert [number_shown(clip[i]) for i in order] == order


def test_what_is_written_reads_back_also_through_a_kept_index(monkeypatch):
    odd = Video(USER_FILES / "videos/odd_321x193.mp4")
    with write_video(Path("copy.mkv"), 29.97) as append:
        for i in range(25):
            append(odd[i])
    monkeypatch.setattr(video, "LARGE", 0)
    assert len(Video(Path("copy.mkv"))) == 25
    with monkeypatch.context() as patch:
        patch.setattr(video, "index_from_packets", None)
        assert len(copy := Video(Path("copy.mkv"))) == 25
    assert [number_shown(copy[i]) for i in (24, 3, 12)] == [24, 3, 12]
    assert copy[0].shape == (194, 322, 3) and copy.times[24] == pytest.approx(24 / 29.97, 1e-3)
    assert np.abs(cell(copy[0], 7.5, 3) - PATCHES[0]).max() <= 4


@pytest.mark.parametrize("name", ["hevc", "h264_open_gop", "start_at_2s"])
def test_a_large_mp4_is_indexed_from_its_header(name, monkeypatch):
    monkeypatch.setattr(video, "LARGE", 0)
    monkeypatch.setattr(video, "index_from_packets", None)
    facts = CLIPS[f"videos/{name}.mp4"]
    clip = Video(USER_FILES / f"videos/{name}.mp4")
    order = np.random.default_rng(0).permutation(facts["frames"]).tolist()
    assert [number_shown(clip[i]) for i in order] == order
    np.testing.assert_allclose(clip.times, np.arange(facts["frames"]) / facts["fps"])


def test_a_header_is_not_believed_of_a_cut_or_unsteady_video():
    with av.open(USER_FILES / "videos/hevc.mp4") as source, av.open("cut.mp4", "w") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        last = next(i for i in range(70, 90) if packets[i].pts > packets[i + 1].pts)
        for packet in packets[: last + 1]:  # without the B-frames that precede the last picture
            packet.stream = stream
            out.mux(packet)
    assert index_from_header(Path("cut.mp4")) is None
    for name in ("vfr", "trimmed_editlist"):
        assert index_from_header(USER_FILES / f"videos/{name}.mp4") is None
