import numpy as np
import pytest

from formats.record import Scene, Track
from scoring import metrics
from scoring.videos import (
    FrameScore,
    Outcome,
    Task,
    figures,
    query_frame,
    readable_frames,
    subsets,
    window,
)


def scores(js, area=0.1):
    """None stands for a frame where the object is absent and nothing was found."""
    return [
        FrameScore(i, area, j is not None, bool(j), *[1.0 if j is None else j] * 2, 0.0)
        for i, j in enumerate(js)
    ]


def test_retention_counts_only_sequences_that_start_well():
    sequences = [[0.8, 0.6], [0.8, 0.2], [0.4, 0.9]]
    assert [metrics.retention(sequences, p) for p in (0.1, 0.3, 0.5, 0.7, 0.9)] == [
        1,
        2 / 3,
        0.5,
        0,
        None,
    ]


def test_figures_average_frames_then_tracks():
    row = figures([scores([0.6, 0.0, None, None]), scores([0.2])], sequence=2, knows_absence=True)
    assert [row[key] for key in ("jf", "jf_visible", "va")] == pytest.approx(
        [(0.65 + 0.2) / 2, 0.25, (2 / 3 + 1) / 2]
    )
    assert (
        row["recall"] == {"0.1": 0.5, "0.3": 0.5, "0.5": 0.5, "0.7": 1}
        and row["mean_recall"] == 0.625
    )


def test_the_subsets_of_tables_3_and_5():
    def outcome(name, query, target, area=0.1):
        return Outcome("", Task("", name, "ego", "exo", 0), scores(query)[1:], scores(target, area))

    parts = subsets(
        [
            outcome("plain", [1, 1, 1], [1, 1, 1], area=0.01),
            outcome("late", [1, 1, 1], [None, 1, 1]),
            outcome("apart", [1, 1, None], [None, None, 1]),
            outcome("only at the query", [1, None, None], [1, 1, 1]),
            outcome("never", [1, 1, 1], [None, None, None], area=0),
        ]
    )
    names = {
        key: [o.task.object for o in parts[key]] for key in ("small", "late", "disjoint", "exo-ego")
    }
    assert names == {
        "small": ["plain"],
        "late": ["late", "apart"],
        "disjoint": ["apart"],
        "exo-ego": [],
    }


def tracked(labelled, query, other=(0, 5400), every_frame=True):
    """The frames used for one track, in a three-minute scene that another object spans."""
    tracks = {
        name: dict.fromkeys(("ego", "exo"), Track(np.array(frames), np.array(frames), None))
        for name, frames in (("1", labelled), ("2", other))
    }
    scene = Scene("", {}, tracks)
    frames = readable_frames(scene, every_frame)
    return frames[window(scene, Task("", "1", "ego", "exo", query), frames)].tolist()


@pytest.mark.parametrize(
    ("labelled", "query", "first", "last"),
    [
        (range(1000, 1300), 1100, 1000, 1299),  # short, so whole
        (range(5400), 90, 90, 689),
        (range(5400), 5300, 4800, 5399),
        (range(0, 5400, 30), 60, 60, 630),  # no frame is tracked beyond the last that is scored
        ([0, 1000, 3000], 1000, 0, 1000),  # too sparse for two labels in 600 frames
    ],
)
def test_a_track_is_followed_through_consecutive_frames(labelled, query, first, last):
    assert tracked(labelled, query) == list(range(first, last + 1))


def test_without_the_frames_between_labels_the_window_counts_labelled_ones():
    labelled = list(range(0, 30_000, 30))
    assert tracked(labelled, 30, every_frame=False) == labelled[1:601]


def test_the_query_is_the_first_frame_with_enough_to_mark():
    def chosen(*pixels):
        frames = np.arange(len(pixels))
        return query_frame(Track(frames, frames, lambda i: np.arange(10_000) < pixels[i]))

    assert [chosen(10, 500), chosen(3, 20, 500), chosen(3, 8, 5)] == [0, 1, 1]
