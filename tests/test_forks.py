"""docs/forks.md, carried out."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from conftest import ROOT, merged, randomised, run

from common.masks import box_of
from formats.images import object_ids, read_ids

PAGE = (ROOT / "docs/forks.md").read_text()
QUICK = "--steps 1 --batch 2 --val-count 2 --size 64 --condition-block 1"


def edited_copy(folder, page):
    for path in [*ROOT.glob("*.py"), *ROOT.glob("[!.]*/*.py"), *ROOT.glob("checkpoints/*")]:
        (copy := folder / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
        shutil.copy(path, copy)
    for name, edit in re.findall(r"^--- (\S+)\n((?:[-+ ](?!-- ).*\n)+)", page, re.M):
        old, new = (
            "".join(line[1:] for line in edit.splitlines(True) if line[0] in kept)
            for kept in (" -", " +")
        )
        text = (folder / name).read_text() if old else ""
        assert text.count(old) == 1, f"the edit no longer fits {name}"
        (folder / name).write_text(text.replace(old, new))
    return folder


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    return edited_copy(tmp_path_factory.mktemp("fork"), PAGE)


def typed(fork, start, *more, page=PAGE):
    """The page's command that starts so."""
    [[script, *flags]] = (line.split() for line in re.findall(rf"^python ({start}.*)", page, re.M))
    subprocess.run(
        [sys.executable, fork / script, *merged(script.removesuffix(".py"), [*flags, *more])],
        check=True,
    )


def test_a_new_loss(fork, photos, tiny_dino):
    typed(fork, "train.py --focal", *QUICK.split(), "--data", photos, "--backbone", tiny_dino)
    step = json.loads(Path("runs/train-ccmp-stage1/log.jsonl").read_text().splitlines()[1])
    assert 0 < 20 * step["focal"] < step["loss"]


def test_a_new_backbone(fork, photos):
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=3, num_attention_heads=2, image_size=64
    )
    vit, image = (
        randomised(transformers.ViTForImageClassification(config)),
        torch.randn(1, 3, 64, 64),
    )
    vit.save_pretrained("MY-VIT")
    torch.save((image, vit.vit(image).last_hidden_state[:, 1:].detach()), "expected.pt")
    check = (
        f"import sys, torch; sys.path.insert(0, {str(fork)!r}); from pretrained import dino;"
        "x, y = torch.load('expected.pt', weights_only=True);"
        "assert (dino.load_vit('MY-VIT')(x).flatten(2).mT - y).abs().max() < 1e-4"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
    typed(fork, "train.py --backbone", *QUICK.split(), "--data", photos, "--backbone", "MY-VIT")


def test_a_new_dataset(fork, photos, tiny_dino):
    for photo in photos.glob("scene-0-000[01]/views/*.jpg"):
        (scene := Path("POLYGONS", photo.parts[-3])).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, scene)
        ids, lines = read_ids(photo.parents[1] / f"masks/{photo.stem}.png"), []
        for i in object_ids(ids)[:3]:
            x0, y0, x1, y1 = box_of(ids == i).ravel()
            lines.append(f"{i} {x0} {y0} {x1} {y0} {x1} {y1} {x0} {y1}\n")
        (scene / f"{photo.stem}.txt").write_text("".join(lines))
    typed(fork, "train.py --data", *QUICK.split(), "--backbone", tiny_dino)
    typed(fork, "evaluate.py", "--size", 224, "--no-second-look", "--out", "scores")
    assert json.loads(Path("scores/metrics.json").read_text())["all"]["iou"] > 0.3


def test_the_tutorials_second_token(tmp_path_factory, photos, tiny_dino, capfd):
    page = (ROOT / "docs/tutorial.md").read_text()
    fork = edited_copy(tmp_path_factory.mktemp("tutorial"), page)
    tiny = "--condition-block 1 --encoder-blocks 2 --size 56 --steps 1 --batch 1 --val-count 1"
    flags = *tiny.split(), "--data", photos, "--backbone", tiny_dino
    run("train", "--preset", "nano", *flags)
    typed(fork, "train.py --preset nano --stage 2 --checkpoint", *flags, page=page)
    assert "lacks: background_projector.weight" in capfd.readouterr().out
