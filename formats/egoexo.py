"""Ego-Exo4D: as downloaded, as the preprocessed "SegSwap" folders, or as the challenge's truth.

annotations/relations_<split>.json                                 as downloaded
takes/<take_name>/frame_aligned_videos/[downscaled/448/]<camera>.mp4

<take_uid>/annotation.json, <take_uid>/<camera>/<frame>.jpg        SegSwap
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import Unreadable, UserError
from common.files import cache_folder, cached, read_json, stamp, write_json
from formats.annotations import Take, parse_relations, parse_segswap, parse_truth, read_takes
from formats.images import read_benchmark_photo, write_image
from formats.record import Scene, Split, is_ego
from formats.video import Video, open_video

LABELLED_EVERY = 30  # frames, which is one second
READ_ERROR = -1  # in place of a video's length: the disk or the network failed, not the file


def relations_files(root: Path) -> dict[str, Path]:
    """By split."""
    paths = [*root.glob("relations_*.json"), *root.glob("annotations/relations_*.json")]
    return {path.stem.removeprefix("relations_"): path for path in sorted(paths)}


def listed_takes(splits: Path, split: str) -> list[str]:
    lists = read_json(splits)
    uids = lists.get(split) if isinstance(lists, dict) else None
    if not isinstance(uids, list) or not all(isinstance(uid, str) for uid in uids):
        raise UserError(
            f'{splits} has no "{split}" list of takes; give --splits the benchmark\'s split.json'
        )
    return list(dict.fromkeys(uids))


def scene_of(uid: str, take: Take, views: dict | None = None) -> Scene:
    return Scene(uid, views or {}, take.tracks, "egoexo", take.scenario)


def last_frames(take: Take) -> dict[str, int]:
    """For each camera in use, the last frame that has a mask, or 0 if none has."""
    last: dict[str, int] = {}
    for cameras in take.tracks.values():
        for camera, track in cameras.items():
            last[camera] = max([last.get(camera, 0), *track.visible[-1:].tolist()])
    return last


def video_copies(root: Path, take: Take, camera: str) -> list[Path]:
    """Those that were downloaded, the full size first."""
    folder = root / "takes" / take.name / "frame_aligned_videos"
    paths = [folder / f"{camera}.mp4", folder / "downscaled" / "448" / f"{camera}.mp4"]
    return [path for path in paths if path.exists()]


def read_download(root: Path, split: str, splits: Path | None) -> Split:
    files = relations_files(root)
    if not files:
        raise UserError(
            f"{root} has Ego-Exo4D's videos but no annotations/relations_*.json; run `egoexo -o "
            "DIR --parts annotations`, without --benchmarks, and give --data the DIR above takes/"
        )
    takes: dict[str, Take] = {}
    for name, path in files.items():
        # The benchmark's lists need not agree with the dataset's own files about a take's split.
        if splits or name == split:
            takes |= read_takes([path], parse_relations)
    uids = listed_takes(splits, split) if splits else list(takes)

    needs = {uid: last_frames(takes[uid]) for uid in uids if uid in takes}
    copies = {}
    for uid, cameras in needs.items():
        for camera in cameras:
            copies[uid, camera] = video_copies(root, takes[uid], camera)
    lengths = video_lengths(list(chain.from_iterable(copies.values())))

    result = Split(split, "egoexo", [])
    for uid in uids:
        if uid not in takes:
            result.skipped[uid] = "withdrawn: it has no annotations"
            continue
        take = takes[uid]
        views = {}
        for camera, last in needs[uid].items():
            whole = [path for path in copies[uid, camera] if is_whole(lengths[path], last)]
            if whole:
                take = ending_at(take, camera, lengths[whole[0]])
                views[camera] = ExtractedFrames(whole[0], take, camera)
            else:
                fault = fault_of([lengths[path] for path in copies[uid, camera]])
                result.skipped[uid] = f"{fault}: {take.name}/{camera}.mp4"
        result.add(scene_of(uid, take, views))
    return result


def is_whole(length: int, last_mask: int) -> bool:
    """One mask may lie past the video's end. That costs its own frame, and not the take."""
    return length > max(0, last_mask - LABELLED_EVERY)


def fault_of(lengths: list[int]) -> str:
    """Why none of a video's copies will do."""
    if not lengths:
        return "missing"
    return "unreadable" if READ_ERROR in lengths else "truncated"


def ending_at(take: Take, camera: str, length: int) -> Take:
    """Without this camera's "not visible" labels past the end of its video.

    One stays if another camera has a mask at that frame, since the benchmark then scores it.
    """
    tracks = {}
    for name, cameras in take.tracks.items():
        tracks[name] = dict(cameras)
        if camera in cameras and cameras[camera].last >= length:
            known = cameras[camera].known
            shown = np.concatenate([track.visible for track in cameras.values()])
            kept = known[(known < length) | np.isin(known, shown)]
            tracks[name][camera] = replace(cameras[camera], known=kept)
    return take._replace(tracks=tracks)


def video_length(path: Path) -> int:
    """Frames by its header, 0 if the file is damaged, or READ_ERROR."""
    try:
        with open_video(path) as container:
            return container.streams.video[0].frames or len(Video(path))
    except OSError:
        return READ_ERROR
    except UserError as error:
        return READ_ERROR if isinstance(error.__context__, OSError) else 0


def video_lengths(paths: list[Path]) -> dict[Path, int]:
    """Thousands take minutes, so they are kept. A failure may pass, so it is tried again."""

    def measure(known: list[int]) -> list[int]:
        again = [path for path, length in zip(paths, known, strict=True) if length <= 0]
        with ThreadPoolExecutor() as pool:
            measured = dict(zip(again, pool.map(video_length, again), strict=True))
        return [measured.get(path, length) for path, length in zip(paths, known, strict=True)]

    def first_time(into: Path) -> None:
        write_json(into, measure([0] * len(paths)), indent=None)

    kept = cached(f"video-lengths/{stamp(*paths)}.json", first_time)
    known = read_json(kept)
    lengths = measure(known)
    if lengths != known:
        write_json(kept, lengths, indent=None)
    return dict(zip(paths, lengths, strict=True))


class ExtractedFrames:
    """A video's frames at the size of the official preprocessing.

    A seek in 4K video costs a hundred times what its JPEG does, and training draws a labelled frame
    often, so those are stored on first use. The frames between them would fill any disk.
    """

    def __init__(self, path: Path, take: Take, camera: str) -> None:
        self.video = Video(path)
        self.is_small_copy = path.parent.name == "448"
        self.tracks = [tracks[camera] for tracks in take.tracks.values() if camera in tracks]

    @cached_property
    def folder(self) -> Path:
        return cache_folder() / "frames" / stamp(self.video.path)

    def decode(self, frame: int) -> np.ndarray:
        try:
            image = Image.fromarray(self.video[frame])
        except (UserError, IndexError) as error:
            raise Unreadable(f"cannot read frame {frame} of {self.video.path}: {error}") from None
        # Ego is halved to 704x704 and exo quartered to 960x540, without antialiasing.
        longest = 704 if is_ego(self.video.path.name) else 960
        step = max(1, max(image.size) / longest)
        size = (round(image.width / step), round(image.height / step))
        whole = (0, 0, image.width, image.height)
        small = image.transform(size, Image.Transform.EXTENT, whole, Image.Resampling.BILINEAR)
        return np.array(small)

    def __call__(self, frame: int) -> np.ndarray:
        if not any(track.knows(frame) or track.shows(frame) for track in self.tracks):
            return self.decode(frame)
        path = self.folder / f"{frame}.jpg"
        if not path.exists():
            pixels = self.decode(frame)
            try:
                write_image(path, pixels)
            except (OSError, UserError):  # Windows cannot replace what another worker is reading
                if not path.exists():
                    raise
        return read_stored_frame(self.folder, frame)


def read_stored_frame(folder: Path, frame: int) -> np.ndarray:
    return read_benchmark_photo(folder / f"{frame}.jpg")


def read_segswap(root: Path, split: str, splits: Path | None) -> Split:
    if not splits and not (root / "split.json").exists():
        raise UserError(f"{root} has no split.json; give the benchmark's with --splits")
    uids = listed_takes(splits or root / "split.json", split)
    expected = [root / uid / "annotation.json" for uid in uids]
    paths = [path for path in expected if path.exists()]
    takes = read_takes(paths, parse_segswap) if paths else {}
    result = Split(split, "egoexo", [], knows_absence=False, every_frame=False)
    for uid in uids:
        if uid not in takes:
            result.skipped[uid] = "withdrawn: it has no annotation.json"
            continue
        views = {}
        for camera, last in last_frames(takes[uid]).items():
            folder = root / uid / camera
            views[camera] = partial(read_stored_frame, folder)
            if not (folder / f"{last}.jpg").exists():
                fault = "truncated" if (folder / "0.jpg").exists() else "missing"
                result.skipped[uid] = f"{fault}: {camera}/{last}.jpg"
        result.add(scene_of(uid, takes[uid], views))
    return result


def read_truth(path: Path) -> Split:
    """Labels alone, to score a submission against."""
    if not path.is_file():
        raise UserError(f"{path} does not exist; give --truth the challenge's ground-truth JSON")
    takes = read_takes([path], parse_truth)
    return Split(path.stem, "egoexo", [scene_of(uid, take) for uid, take in takes.items()])
