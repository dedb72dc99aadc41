"""predict.py and evaluate.py on photos, with the shipped model and the real SAM 2."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import EXACT, USER_FILES, VECTORS, launch, run
from PIL import Image
from safetensors.torch import load_file

from common.errors import UserError
from common.masks import bounding_box, overlap
from common.runtime import Runtime
from formats.images import read_ids, write_image
from formats.overlay import RUNNER_UP
from inference.match import MatchConfig
from inference.start import load_matcher
from predict import Finder, load
from render.dataset import built_in
from scoring import metrics

MUG, PLAIN = USER_FILES / "masks/binary_0_255.png", USER_FILES / "photos/plain.jpg"
RELEASE = [
    "--checkpoint",
    VECTORS / "tiny_container.pth",
    "--size",
    128,
    "--no-refine",
    "--visible-above",
    0,
]


def predict(*flags):
    run("predict", *flags, "--out", "out", "--overwrite")
    mask = np.array(Image.open("out/mask.png"))
    assert set(np.unique(mask)) <= {0, 255}
    return mask > 0, json.loads(Path("out/result.json").read_text())


def iou(a, b):
    return metrics.iou(*overlap(a, b))


def test_the_demo_finds_the_right_object():
    mask, result = predict()
    ego, exo = (
        read_ids(next(built_in("demo").glob(f"*/masks/{view}.png"))) for view in ("ego", "exo")
    )
    asked = np.bincount(ego[ego > 0]).argmax()
    assert (
        result["visible"]
        and result["query_area"] == (ego == asked).sum()
        and iou(mask, exo == asked) > 0.8
    )


@pytest.mark.parametrize(
    "query", [["--mask", MUG], ["--box", "70,60,210,180"], ["--point", "120,120"]]
)
def test_a_mask_a_box_and_a_point_all_find_the_mug_in_a_turned_photo(query):
    mask, result = predict(
        "--source", PLAIN, *query, "--target", USER_FILES / "photos/exif_6.jpg", "--size", 224
    )
    assert iou(mask, read_ids(MUG) > 0) > 0.85 and result["query_area"] == pytest.approx(
        10505, rel=0.15
    )


def test_not_visible_is_an_answer():
    write_image(Path("lawn.png"), np.full((100, 150, 3), (60, 140, 70), np.uint8))
    mask, result = predict("--source", PLAIN, "--mask", MUG, "--target", "lawn.png", "--no-refine")
    assert (
        mask.shape == (100, 150)
        and not mask.any()
        and not result["visible"]
        and result["confidence"] < 0.5
    )


def test_a_rejected_guess_and_a_runner_up_are_drawn_and_written(capsys):
    photo = np.array(Image.open(PLAIN).convert("RGB"))
    write_image(Path("two.png"), np.hstack([photo, photo]))
    flags = "--target", "two.png", "--size", 224, "--no-refine", "--visible-above", 1
    mask, result = predict("--source", PLAIN, "--mask", MUG, *flags)
    assert not mask.any() and "not found: 9" in capsys.readouterr().out
    lefts = sorted([result["box"][0], result["runner_up"]["box"][0]])
    left = bounding_box(read_ids(MUG) > 0)[0]
    assert lefts == pytest.approx([left, left + photo.shape[1]], abs=20)
    assert 0.2 < result["runner_up"]["confidence"] < 0.6
    assert (np.array(Image.open("out/overlay.png")) == RUNNER_UP).all(2).sum() > 500


def write_sample(inputs, i):
    for name, tensor in zip(["source", "mask", "target"], inputs, strict=False):
        pixels = (tensor[i] * 255).round().byte().permute(1, 2, 0).squeeze().numpy()
        write_image(Path(f"{name}.png"), pixels)
    return ["--source", "source.png", "--mask", "mask.png", "--target", "target.png", *RELEASE]


@pytest.mark.parametrize("i", [0, 1])
def test_the_authors_checkpoint_gives_the_releases_answers(inputs, i):
    mask, result = predict(*write_sample(inputs, i))
    expected = load_file(VECTORS / "tiny_expected_rope_bf16.safetensors")
    logits = expected["mask_logits"][i, 0].numpy()
    assert np.array_equal(mask[abs(logits) > 5e-3], (logits > 0)[abs(logits) > 5e-3])
    assert result["confidence"] == pytest.approx(
        expected["visibility_logit"][i].sigmoid().item(), abs=1e-3
    )


@pytest.mark.parametrize("checkpoint", [None, VECTORS / "tiny_container.pth"])
def test_a_tiny_query_is_lost_only_to_reproduce_the_release(checkpoint):
    photo = np.random.default_rng(0).integers(0, 255, (900, 1200, 3), np.uint8)
    dots = [np.zeros((900, 1200), bool) for _ in range(2)]
    dots[0][3, 3] = dots[1][601, 901] = True
    for as_published in (False, True):
        matcher = load_matcher(
            MatchConfig(checkpoint, 128, refine=False), Runtime(), as_published=as_published
        )
        first, second = matcher(picture := matcher.picture(photo), dots, picture)
        assert (first.confidence == second.confidence) == bool(checkpoint and as_published)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--mask", USER_FILES / "masks/empty.png"], "is empty"),
        (["--mask", MUG, "--point", "1,1"], "one of"),
        (["--box", "1,2,3"], "expected X0,Y0,X1,Y1"),
        (["--point", "400,10"], "320x240"),
        (["--box", "0.1,0.2,0.5,0.6"], "in pixels"),
        (["--point", "0.53,0.65"], "looks like fractions"),
        (["--box", "182,126,44,30"], "second corner of 182,126,44,30 is before the first"),
        (["--mask", USER_FILES / "masks/palette_ids_void.png"], "choose with --object"),
        (["--mask", MUG, "--target", USER_FILES / "photos/truncated.jpg"], "cut short"),
        (["--mask", MUG, "--method", "xtrack"], "rendered scenes only; .* name a --checkpoint"),
        (["--point", "9,9", "--object", 1], "--object acts only"),
        (["--mask", MUG, "--offset", 1], "--offset acts only"),
        (["--mask", MUG, "--memories", 7], "--memories acts only"),
        (["--mask", MUG, "--no-refine", "--sam", "x"], "--sam acts only"),
        (["--mask", MUG, "--target", USER_FILES / "videos/hevc.mp4", "--fps", 9], "--fps acts"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, cause):
    target = [] if "--target" in flags else ["--target", PLAIN]
    with pytest.raises(UserError, match=cause):
        predict("--source", PLAIN, *target, *flags)
    assert not Path("out").exists()


def test_evaluate_scores_what_predict_computes_on_any_number_of_processes(sparse_photos):
    photos = sparse_photos
    flags = ["--size", 224, "--no-refine", *EXACT]
    run("evaluate", "--data", photos, *flags, "--out", "one", "--save-masks")
    done = launch("evaluate", "--data", photos, *flags, "--out", "two", processes=2)
    assert done.returncode == 0, done.stderr
    one, two = (json.loads(Path(f"{name}/metrics.json").read_text()) for name in ("one", "two"))
    ious = []
    for path in sorted(Path("one/masks").glob("*/ego-exo-*.png")):
        scene, chosen = photos / path.parent.name, int(path.stem.split("-")[2])
        if bounding_box(truth := read_ids(scene / "masks/exo.png") == chosen):
            ious.append(iou(truth, read_ids(path) > 0))
    assert one["ego-exo"]["iou"] == pytest.approx(np.mean(ious)) and np.mean(ious) > 0.4
    assert two["all"]["iou"] == pytest.approx(one["all"]["iou"], abs=1e-4)
    ids = read_ids(scene / "masks/ego.png")
    objects = np.unique(ids)[1:].tolist()
    finder = Finder(load_matcher(MatchConfig(size=224, refine=False), Runtime()))
    views = scene / "views"
    answers = finder.find_all(views / "ego.jpg", [ids == i for i in objects], views / "exo.jpg")
    assert iou(answers[objects.index(chosen)].best_guess, read_ids(path) > 0) > 0.995


@pytest.mark.parametrize("flags", ["--split val", "--objects 1", "--cycle-dice 5"])
def test_evaluate_refuses_a_flag_that_would_change_nothing(photos, flags):
    with pytest.raises(UserError, match="splits|video methods|only with --ttt"):
        run("evaluate", "--data", photos, *flags.split())


def test_the_threshold_of_visible_reaches_the_scores(photos):
    flags = ["--data", photos / "scene-0-0000", "--size", 112, "--no-refine", "--no-second-look"]
    for above in (0, 1):
        run("evaluate", *flags, "--visible-above", above, "--out", above)
        sizes = json.loads(Path(f"{above}/metrics.json").read_text())["all"]["by_size"]
        assert {row["visible_recall"] for row in sizes.values()} == {1 - above}


@pytest.fixture(scope="module")
def finder():
    """Without SAM 2, to be quick. The test of the wheel calls `load` itself."""
    return Finder(load_matcher(MatchConfig(size=112, refine=False), Runtime()))


def test_paths_pillow_images_and_arrays_give_the_same_answer(finder):
    turned = USER_FILES / "photos/exif_6.jpg"
    expected = finder.find(str(PLAIN), MUG, turned)
    assert expected.visible and iou(expected.mask, read_ids(MUG) > 0) > 0.7
    photo, mask = np.asarray(Image.open(PLAIN)), np.asarray(Image.open(MUG))
    masks = [Image.open(MUG), mask, mask > 0, mask / 255, (mask > 0).astype(np.int64)]
    for answer in finder.find_all(photo, masks, Image.open(turned)):
        assert iou(answer.mask, expected.mask) > 0.99
        assert answer.confidence == pytest.approx(expected.confidence, abs=1e-3)
    assert finder.find_all(photo, [], photo) == []


@pytest.mark.parametrize(
    ("source", "mask", "cause"),
    [
        ("gone.jpg", MUG, "does not exist"),
        (np.zeros((240, 320, 3)), MUG, "must be uint8"),
        (np.zeros((3, 240, 320), np.uint8), MUG, "is no picture"),
        (PLAIN, np.zeros((240, 320), bool), "is empty"),
        (PLAIN, np.ones((320, 240), bool), "is 240x320 but"),
        (PLAIN, [[0, 1]], "not list"),
        (PLAIN, USER_FILES / "masks/palette_ids_void.png", "an array such as `ids == 1`"),
    ],
)
def test_the_python_interface_names_what_is_wrong(finder, source, mask, cause):
    with pytest.raises(UserError, match=cause):
        finder.find(source, mask, PLAIN)


def test_load_names_a_missing_checkpoint_or_device():
    with pytest.raises(UserError, match="does not exist"):
        load("gone.safetensors")
    with pytest.raises(UserError, match="device tpu is not available"):
        load(device="tpu")
