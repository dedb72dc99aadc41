import numpy as np
import pytest

from formats.record import Scene, Track
from scoring import metrics
from scoring.videos import FrameScore, Outcome, Task, figures, query_frame, sample_frames, subsets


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


@pytest.mark.parametrize("seed", range(20))
def test_at_most_600_frames_and_every_label_that_fits(seed):
    rng = np.random.default_rng(seed)
    labelled = np.sort(rng.permutation(1500)[: int(1200 ** rng.random())]) * rng.choice([1, 30])
    frames = sample_frames(Scene("", {}, {"1": {"ego": Track(labelled, labelled, None)}}), True)
    assert (
        len(frames) <= 600
        and (np.diff(frames) > 0).all()
        and list(frames[[0, -1]]) == list(labelled[[0, -1]])
    )
    assert np.isin(labelled, frames).sum() == min(len(labelled), 600)


def test_the_query_is_the_first_frame_with_enough_to_mark():
    def chosen(*pixels):
        frames = np.arange(len(pixels))
        return query_frame(Track(frames, frames, lambda i: np.arange(10_000) < pixels[i]), frames)

    assert [chosen(10, 500), chosen(3, 20, 500), chosen(3, 8, 5)] == [0, 1, 1]
