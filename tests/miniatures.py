"""Rendered scenes in the benchmarks' layouts, with their real camera names, sizes and encodings."""

import json

import numpy as np
from PIL import Image

from common.masks import nearest
from formats import rle
from formats.video import write_video
from render.dataset import make_world

CAMERAS = {
    "aria01_214-1": ("ego", (1408, 1408), (448, 448)),
    "cam01": ("exo", (2160, 3840), (448, 796)),
}
SPLITS = {"train": ["uid-0", "uid-withdrawn"], "val": ["uid-1"], "test": ["uid-2", "uid-3"]}
NAMES = {1: "stainless bowl_0", 2: "crème $brûlée/pot$_0", 3: "knife_0"}
FRAMES = (0, 30)


def lz_compress(text):
    """LZString's compressor, for ASCII."""
    codes, bits, unsent, phrase, written = {}, [], set(), "", 0

    def put(value, width):
        bits.append(format(value, f"0{width}b")[::-1])

    def send(phrase):
        nonlocal written
        if phrase in unsent:
            unsent.remove(phrase)
            put(0, (2 + written).bit_length())
            put(ord(phrase), 8)
            written += 1
        else:
            put(codes[phrase], (2 + written).bit_length())
        written += 1

    for letter in text:
        if letter not in codes:
            codes[letter] = len(codes) + 3
            unsent.add(letter)
        if phrase + letter in codes:
            phrase += letter
        else:
            send(phrase)
            codes[phrase + letter], phrase = len(codes) + 3, letter
    send(phrase)
    put(2, (2 + written).bit_length())
    stream = "".join(bits)
    stream += "0" * (6 - len(stream) % 6)
    return "".join(rle.ALPHABET[int(stream[i : i + 6], 2)] for i in range(0, len(stream), 6))


def dump(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def resized(photo, height, width):
    return Image.fromarray(photo).resize((width, height), Image.Resampling.BILINEAR)


def write_take(root, number):
    """One take in all three layouts. Returns its raw annotations, truth and HANDAL-X pairs."""
    world, uid, name = make_world(7, number), f"uid-{number}", f"kitchen_cooking_{number}"
    shots = {frame: world.shoot(frame / 15) for frame in FRAMES}
    masks = {thing: {} for thing in NAMES.values()}
    for camera, (view, full, small) in CAMERAS.items():
        folder = root / "download/takes" / name / "frame_aligned_videos"
        # Only one video is at full size, since 4K takes seconds to encode.
        path, size = (
            (folder, full) if (number, view) == (2, "ego") else (folder / "downscaled/448", small)
        )
        pictures = {frame: np.array(resized(shots[frame][view][0], *size)) for frame in FRAMES}
        with write_video(path / f"{camera}.mp4", 30, keyframe_every=20) as append:
            for frame in range(FRAMES[-1] + 2):
                append(pictures.get(frame, np.zeros_like(pictures[0])))
        (root / "segswap" / uid / camera).mkdir(parents=True)
        for frame in FRAMES:
            photo, ids = shots[frame][view]
            resized(photo, *((704, 704) if view == "ego" else (540, 960))).save(
                root / "segswap" / uid / camera / f"{frame}.jpg"
            )
            for i, thing in NAMES.items():
                shown = masks[thing].setdefault(camera, {})
                if (ids == i).any() and (i, view, frame) != (3, "exo", 30):  # one is surely absent
                    shown[str(frame)] = rle.encode(nearest(np.asfortranarray(ids == i), *full))
    masks["lonely_0"] = {"cam01": masks[NAMES[1]]["cam01"]}  # an object without a camera pair

    def raw(mask):
        height, width = mask["size"]
        return {
            "width": width,
            "height": height,
            "encodedMask": lz_compress(mask["counts"]),
            "intSegClicks": {},
        }

    objects = {
        thing: {
            camera: {
                "annotation": {f: raw(shown[f]) for f in reversed(shown)},
                "annotated_frames": list(FRAMES),
            }
            for camera, shown in cameras.items()
        }
        for thing, cameras in masks.items()
    }
    take = {"masks": masks, "subsample_idx": list(FRAMES)}
    dump(root / "segswap" / uid / "annotation.json", take)
    known = {thing: dict.fromkeys(cameras, FRAMES) for thing, cameras in masks.items()}
    scenario = ["Cooking", "Bike Repair"][number % 2]
    return (
        {"take_name": name, "scenario": scenario, "object_masks": objects},
        take | {"annotated_frames": known},
        handal_pairs(root / "handal", number, shots),
    )


def handal_pairs(root, number, shots):
    folder = f"handal_dataset_mugs/{'train' if number < 2 else 'test'}/{number:06d}/rgb"
    (root / folder).mkdir(parents=True)
    for frame in FRAMES:
        resized(shots[frame]["exo"][0], 720, 1280).save(root / folder / f"{frame:06d}.jpg")

    def instances(frame, i):
        mask = nearest(shots[frame]["exo"][1] == i, 720, 1280)
        return [
            {"segmentation": rle.encode(mask), "area": float(mask.sum()), "category_id": 255.0}
        ] * int(mask.any())

    return [
        {
            "first_frame_image": f"{folder}/000000.jpg",
            "image": f"{folder}/000030.jpg",
            "first_frame_anns": instances(0, i),
            "anns": instances(30, i),
            "video_name": "handal_dataset_mugs",
        }
        for i in (1, 2, 99)
    ]


def write_benchmarks(root):
    """root/download, root/segswap, root/handal, root/split.json and root/truth.json."""
    takes = {f"uid-{number}": write_take(root, number) for number in range(4)}
    for split, uids in SPLITS.items():
        relations = {uid: takes[uid][0] for uid in uids if uid in takes}
        dump(root / f"download/annotations/relations_{split}.json", {"annotations": relations})
    dump(root / "split.json", SPLITS)
    dump(root / "segswap/split.json", SPLITS)
    dump(root / "truth.json", {"annotations": {uid: takes[uid][1] for uid in SPLITS["test"]}})
    dump(root / "handal/handal_train_visual.json", takes["uid-0"][2] + takes["uid-1"][2])
    dump(root / "handal/handal_test_visual.json", takes["uid-2"][2] + takes["uid-3"][2])
