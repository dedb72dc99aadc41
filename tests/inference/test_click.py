"""The click window, driven by synthetic events, with a stand-in for SAM 2."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.backend_bases import KeyEvent, MouseEvent
from PIL import Image

from common.errors import UserError
from common.masks import jaccard
from common.runtime import Runtime
from inference.click import click_marks, mask_from_clicks, require_display
from pretrained.sam import Sam

GREYS = np.zeros((60, 80), np.uint8)
GREYS[10:30, 10:30] = 100
GREYS[10:30, 50:70] = 200
LEFT, RIGHT = (20, 20), (60, 20)


class Greys:
    """Sees 160 pixels a side, and marks the greys that were clicked on, less the excluded ones."""

    encoded = 0

    def embed(self, photo):
        self.encoded += 1
        return np.array(Image.fromarray(photo[..., 0]).resize((160, 160), Image.Resampling.NEAREST))

    def propose(self, seen, box=None, points=None, several=True, labels=None):
        if points is None:
            points, labels = box.mean(axis=0, keepdims=True), np.ones(1)
        x, y = (points * 160).astype(int).T
        mask = np.isin(seen, np.setdiff1d(seen[y, x][labels == 1], seen[y, x][labels == 0]))
        return torch.tensor(mask[None] - 0.5).float(), torch.ones(1)


def as_photo(greys):
    return np.dstack([greys] * 3)


@pytest.fixture
def drive(monkeypatch):
    """A step is a key, a share of the slider, or (x, y) with a button or "up" for the wheel."""
    pyplot.switch_backend("agg")

    def act(canvas, step):
        picture, slider = canvas.figure.axes[:2]
        if isinstance(step, str):
            return [KeyEvent("key_press_event", canvas, step)]
        if isinstance(step, float):
            place, button = slider.transAxes.transform((step, 0.5)), 1
        else:
            picture.apply_aspect()
            place, button = picture.transData.transform(step[:2]), (*step, 1)[2]
        if button == "up":
            return [MouseEvent("scroll_event", canvas, *place, step=1)]
        names = ["button_press_event", "button_release_event"]
        return [MouseEvent(name, canvas, *place, button) for name in names]

    def run(*steps, views=None, sam=None, single=False):
        def show(block):
            canvas = pyplot.gcf().canvas
            canvas.draw()
            for step in steps:
                for event in act(canvas, step):
                    canvas.callbacks.process(event.name, event)

        monkeypatch.setattr(pyplot, "show", show)
        monkeypatch.setattr(pyplot.FigureCanvasBase, "draw_idle", lambda _: None)
        views = views or {"top": [as_photo(GREYS)] * 21, "side $_$": [as_photo(GREYS)]}
        return click_marks(views, sam or Greys(), Runtime(), single)

    yield run
    assert not pyplot.get_fignums()


def test_objects_are_marked_in_several_frames_and_views(drive):
    sam = Greys()
    steps = [LEFT, RIGHT, (*RIGHT, 3), "n", "n", RIGHT, "up", "left", LEFT, "u"]
    marks = drive(*steps, 0.5, "right", RIGHT, "b", "v", LEFT, "enter", sam=sam)
    assert list(marks) == [("side $_$", 0), ("top", 0), ("top", 11)]
    assert np.array_equal(marks["top", 0], GREYS // 100) and marks["top", 0].dtype == np.uint8
    assert np.array_equal(marks["top", 11], GREYS // 200 * 2)
    assert np.array_equal(marks["side $_$", 0], GREYS == 100)
    assert sam.encoded == 4  # once for each frame that was clicked


def test_a_single_mark_moves_to_the_frame_clicked_last(drive):
    marks = drive(LEFT, "n", "right", RIGHT, single=True)
    assert list(marks) == [("top", 1)] and np.array_equal(marks["top", 1], GREYS == 200)


def test_no_marks_is_an_error(drive):
    with pytest.raises(UserError, match="nothing was marked"):
        drive((*LEFT, 3), LEFT, "u", "u")


def test_a_damaged_frame_loses_no_marks(drive):
    class Damaged(list):
        def __getitem__(self, frame):
            if frame:
                raise UserError("damaged")
            return as_photo(GREYS)

    assert list(drive(LEFT, "right", RIGHT, views={"top": Damaged([0, 1])})) == [("top", 0)]


def test_zooming_shows_sam_a_speck_and_cuts_no_large_object_short(drive):
    greys = np.zeros((800, 800), np.uint8)
    greys[403:407, 403:407] = 100  # between the pixels that it sees of the whole
    greys[420:700, 100:700] = 200
    steps = [*[(405, 405, "up")] * 4, (405, 405), "n", (405, 440)]
    [ids] = drive(*steps, views={"top": [as_photo(greys)]}).values()
    assert jaccard(ids == 1, greys == 100) > 0.7 and jaccard(ids == 2, greys == 200) > 0.99


def test_a_small_object_is_outlined_from_close_by():
    greys = np.zeros((1200, 1600), np.uint8)
    greys[503:528, 707:731] = 100
    point, box = np.array([[720, 515]]), np.array([[700, 500], [740, 530]])
    for points, corners in [(point, None), (point, box), (None, box)]:
        mask = mask_from_clicks(Greys(), as_photo(greys), points, box=corners)
        assert jaccard(mask, greys > 0) > 0.97


def test_excluded_points_reach_sam():
    model = SimpleNamespace(prompt_encoder=lambda points, labels, *_: (labels, None))
    sam = SimpleNamespace(model=model, device="cpu")
    sam.decoder = lambda _, prompts, hint: [prompts.expand(4, -1)] * 4  # each mask is the labels
    for labels, expected in [(None, [1, 1]), (np.array([1, 0]), [1, 0])]:
        given, _ = Sam.propose(sam, [torch.ones(1, 1, 2, 2)], points=np.eye(2), labels=labels)
        assert given.tolist() == [expected] * 3


def test_without_a_window_it_says_what_to_give(drive):
    with pytest.raises(UserError, match="no window can open .*; give --mask$"):
        require_display("give --mask")
