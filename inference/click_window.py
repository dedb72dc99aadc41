"""A matplotlib window in which to click on objects. click.py opens it, and makes the masks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import patheffects, pyplot
from matplotlib.widgets import Button, Slider
from PIL import Image

from common.errors import UserError
from common.masks import box_of
from formats import rle
from formats.frames import Frames, Stills
from formats.objects import LARGEST_ID
from formats.overlay import colour_of, mark
from inference.sharpen import WHOLE, cut

# view, frame, points (n, 2) in pixels, labels (n,), the crop on the screen -> (H, W) bool
Segment = Callable[[str, int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
SIDE = 1000  # pixels, of the picture as it is drawn
CLOSEST = 48  # pixels of the frame that fill the window's shorter side, zoomed right in
MOUSE = "Left click: on the object      Right click: not on it      Wheel: zoom"
FRAME_KEYS = {"left": -1, "right": 1, "down": -10, "up": 10}


class Place(NamedTuple):
    view: str
    frame: int
    object: int


class Clicked(NamedTuple):
    """One object in one frame, after a click."""

    place: Place
    points: np.ndarray  # (n, 2) pixels
    labels: np.ndarray  # (n,), 1 on the object and 0 off it
    mask: rle.RLE


class Window:
    def __init__(self, views: dict[str, Frames], segment: Segment, single: bool) -> None:
        self.views = views
        self.segment = segment
        self.single = single
        self.history: list[Clicked] = []  # the whole state, so that undo only drops the last
        self.place = Place(next(iter(views)), 0, 1)
        self.photo = views[self.place.view][0]
        self.zoom = WHOLE
        self.lay_out()
        self.draw()

    def run(self) -> dict[tuple[str, int], np.ndarray]:
        """Until it is closed. Returns (view, frame) -> (H, W) ids, for the marked frames."""
        try:
            pyplot.show(block=True)
        finally:
            self.finish()
        frames = sorted({place[:2] for place in self.marked()})
        found = {(view, frame): self.ids(view, frame) for view, frame in frames}
        return {key: ids for key, ids in found.items() if ids.any()}

    def marked(self) -> dict[Place, Clicked]:
        history = self.history[-1:] if self.single else self.history
        return {clicked.place: clicked for clicked in history}

    def ids(self, view: str, frame: int) -> np.ndarray:
        """Of a marked frame. Smaller objects lie on top, so that none is lost under another."""
        masks = {}
        for place, clicked in self.marked().items():
            if place[:2] == (view, frame):
                masks[place.object] = rle.decode(clicked.mask)
        largest_first = sorted(masks, key=lambda i: -np.count_nonzero(masks[i]))
        ids = np.zeros(masks[largest_first[0]].shape, np.uint8)
        for object_id in largest_first:
            ids[masks[object_id]] = object_id
        return ids

    # What the user can do

    def on_click(self, event: Any) -> None:
        if event.inaxes is not self.axes or event.button not in (1, 3):
            return
        points = np.array([[event.xdata, event.ydata]]).clip(0, self.photo.shape[1::-1])
        labels = np.array([int(event.button == 1)])
        before = self.marked().get(self.place)
        if before:
            points = np.vstack([before.points, points])
            labels = np.concatenate([before.labels, labels])
        if not labels.any():
            self.draw("Left click on the object first.")
            return
        mask = self.segment(self.place.view, self.place.frame, points, labels, self.zoom)
        self.history.append(Clicked(self.place, points, labels, rle.encode(mask)))
        self.draw("" if mask.any() else "SAM 2 found nothing. Click again, or zoom in.")

    def on_scroll(self, event: Any) -> None:
        """The pixel under the pointer stays there."""
        if event.inaxes is not self.axes:
            return
        size = np.array(self.photo.shape[1::-1])
        pointer = np.array([event.xdata, event.ydata]) / size
        share = self.zoom[1, 0] - self.zoom[0, 0]
        new_share = min(1, max(share / 1.5 ** np.sign(event.step), CLOSEST / size.min()))
        corner = (pointer - (pointer - self.zoom[0]) * new_share / share).clip(0, 1 - new_share)
        self.zoom = (np.array([corner, corner + new_share]) * size).round() / size
        self.draw()

    def on_key(self, event: Any) -> None:
        key = (event.key or "").lower()
        if key in FRAME_KEYS:
            self.go_to_frame(self.place.frame + FRAME_KEYS[key])
        elif key in self.actions:
            self.actions[key]()

    def go(self, place: Place) -> None:
        if place[:2] != self.place[:2]:
            try:
                self.photo = self.views[place.view][place.frame]
            except UserError as error:  # the marks so far must outlive a damaged frame
                self.draw(str(error))
                return
        if place.view != self.place.view:
            self.zoom = WHOLE
        self.place = place
        self.draw()

    def go_to_frame(self, frame: float) -> None:
        last = len(self.views[self.place.view]) - 1
        self.go(self.place._replace(frame=int(np.clip(frame, 0, last))))

    def next_view(self) -> None:
        names = list(self.views)
        view = names[(names.index(self.place.view) + 1) % len(names)]
        frame = min(self.place.frame, len(self.views[view]) - 1)
        self.go(Place(view, frame, self.place.object))

    def next_object(self) -> None:
        newest = max((place.object for place in self.marked()), default=0)
        if self.place.object > newest:
            self.draw("Click on this object first.")
        else:
            self.go(self.place._replace(object=min(self.place.object + 1, LARGEST_ID)))

    def previous_object(self) -> None:
        self.go(self.place._replace(object=max(self.place.object - 1, 1)))

    def undo(self) -> None:
        if self.history:
            self.go(self.history.pop().place)

    def finish(self) -> None:
        pyplot.close(self.figure)

    # What the user sees

    def lay_out(self) -> None:
        # matplotlib's own tools and keys would act on the same clicks.
        with pyplot.rc_context({"toolbar": "None"}):
            self.figure = pyplot.figure(figsize=(10, 7), dpi=100)
        canvas = self.figure.canvas
        assert canvas.manager and canvas.manager.key_press_handler_id is not None
        canvas.manager.set_window_title("crossview: click on the objects")
        canvas.mpl_disconnect(canvas.manager.key_press_handler_id)
        canvas.mpl_connect("button_press_event", self.on_click)
        canvas.mpl_connect("scroll_event", self.on_scroll)
        canvas.mpl_connect("key_press_event", self.on_key)

        self.axes = self.figure.add_axes((0.02, 0.17, 0.96, 0.73))
        text = partial(self.figure.text, va="center", parse_math=False)
        self.badge = text(0.025, 0.962, "", size=14, weight="bold")
        self.title = text(0.5, 0.962, "", size=14, ha="center")
        self.status = text(0.5, 0.922, "", size=11, ha="center")

        longest = max(map(len, self.views.values()))
        slider_axes = self.figure.add_axes((0.09, 0.122, 0.84, 0.035), visible=longest > 1)
        self.slider = Slider(
            slider_axes, "Frame ", 0, max(1, longest - 1), valstep=1, initcolor="none"
        )
        self.slider.valtext.set_visible(False)  # the title has it
        self.slider.on_changed(self.go_to_frame)
        frame_keys = "      ← →: one frame      ↓ ↑: ten" if longest > 1 else ""
        text(0.5, 0.095, MOUSE + frame_keys, size=11, ha="center")

        commands = [("Undo", "u", self.undo)]
        if not self.single:
            commands += [("Back an object", "b", self.previous_object)]
            commands += [("Next object", "n", self.next_object)]
        if len(self.views) > 1:
            commands += [("Next view", "v", self.next_view)]
        commands += [("Finish", "enter", self.finish)]
        self.actions = {key: action for _, key, action in commands} | {"ctrl+z": self.undo}
        self.buttons = [self.button(i - len(commands) / 2, *one) for i, one in enumerate(commands)]

    def button(self, column: float, name: str, key: str, action: Callable[[], None]) -> Button:
        """column: from the middle of the window."""
        axes = self.figure.add_axes((0.505 + 0.18 * column, 0.018, 0.17, 0.048))
        button = Button(axes, f"{name} ({key.title()})", useblit=False)
        button.on_clicked(lambda _: action())
        return button

    def draw(self, warning: str = "") -> None:
        _, frame, object_id = self.place
        self.draw_picture()
        self.badge.set_text(f"Object {object_id}")
        self.badge.set_bbox({"color": np.divide(colour_of(object_id), 255), "boxstyle": "round"})
        self.badge.set_visible(not self.single)
        self.title.set_text(self.describe(self.place))
        self.status.set_text(warning or self.summary())
        self.status.set_color("firebrick" if warning else "0.3")
        self.slider.eventson = False
        self.slider.set_val(frame)
        self.slider.eventson = True
        self.figure.canvas.draw_idle()

    def describe(self, place: Place) -> str:
        view = self.views[place.view]
        if len(view) == 1:
            return place.view
        frame = view.paths[place.frame].stem if isinstance(view, Stills) else place.frame
        return f"{place.view} frame {frame}"

    def summary(self) -> str:
        places = [place for place in self.marked() if place.object == self.place.object]
        if not places:
            return "Go to a frame that shows the object well, and click on it."
        texts = [self.describe(place) for place in places]
        if len(texts) > 5:
            texts[5:] = [f"and {len(texts) - 5} more"]
        return f"Marked in {', '.join(texts)}"

    def draw_picture(self) -> None:
        part = Image.fromarray(cut(self.photo, self.zoom))
        scale = SIDE / max(part.size)
        image = part.resize((max(1, round(part.width * scale)), max(1, round(part.height * scale))))
        size = self.photo.shape[1::-1]
        self.axes.clear()
        self.axes.set_axis_off()

        here = [place for place in self.marked() if place[:2] == self.place[:2]]
        if here:
            ids = self.ids(self.place.view, self.place.frame)
            for place in here:
                mask = ids == place.object
                tint = 0.4 if place == self.place else 0.2
                mark(image, cut(mask, self.zoom), colour_of(place.object), tint)
                if mask.any() and not self.single:
                    box = box_of(mask) * size
                    self.draw_number(place.object, box[:, 0].mean(), box[0, 1])
        clicked = self.marked().get(self.place)
        if clicked:
            for label, marker, colour in [(1, "o", "limegreen"), (0, "X", "red")]:
                x, y = clicked.points[clicked.labels == label].T
                self.axes.plot(x, y, marker, color=colour, markeredgecolor="white", markersize=9)
        (left, top), (right, bottom) = self.zoom * size
        self.axes.imshow(image, extent=(left, right, bottom, top), interpolation="bilinear")
        self.axes.set(xlim=(left, right), ylim=(bottom, top))

    def draw_number(self, object_id: int, x: float, y: float) -> None:
        self.axes.annotate(
            str(object_id),
            (x, y),
            xytext=(0, 4),
            textcoords="offset points",
            ha="center",
            color="white",
            size=13,
            weight="bold",
            path_effects=[patheffects.withStroke(linewidth=3, foreground="black")],
        )
