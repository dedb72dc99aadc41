import numpy as np
import pytest
import torch

from common.masks import box_of, jaccard
from common.runtime import Runtime
from formats.folders import read_folders
from inference.match import Guess, MatchConfig
from inference.second_look import PIECES, places, resemblance
from inference.sharpen import put_back
from inference.start import load_matcher
from model import Prediction
from small.colour import colour_overlap
from ttt import TTTConfig


@pytest.mark.parametrize("seed", range(10))
def test_places_are_the_whole_answer_and_its_strongest_pieces(seed):
    rng, logits, pieces = np.random.default_rng(seed), torch.full((168, 224), -9.0), []
    for strength, cell in enumerate(rng.permutation(12)[: seed % 6], start=1):
        mask, (y, x) = np.zeros(logits.shape, bool), np.multiply(divmod(cell, 4), 56)
        mask[y : y + 7 * rng.integers(1, 7), x : x + 7 * rng.integers(1, 7)] = True
        logits[mask] = strength
        pieces.append(mask)
    whole, *found = places(logits)
    assert np.array_equal(whole, box_of(logits.numpy() > 0))
    assert np.allclose(found, [box_of(m) for m in pieces[-PIECES:]] if pieces[1:] else [])


@torch.no_grad()
def test_of_two_objects_that_light_up_the_second_look_keeps_the_right_one(photos):
    matcher, scene = (
        load_matcher(MatchConfig(refine=False), Runtime()),
        read_folders(photos).scenes[0],
    )
    source, target = (matcher.picture(scene.views[view](0)) for view in ("ego", "exo"))
    tracks = [t for t in scene.tracks.values() if t["ego"].shows(0) and t["exo"].shows(0)][:2]

    def sure_of(mask):
        return torch.from_numpy(mask) * 20.0 - 10

    for right, wrong in (tracks, tracks[::-1]):
        asked, truth, other = right["ego"].mask(0), right["exo"].mask(0), wrong["exo"].mask(0)
        likeness = [resemblance(source, asked, target, sure_of(m)) for m in (truth, other)]
        first = Guess(sure_of(truth | other), 0.0)
        guess = matcher.look_again(source, asked, target, first, rough=False)
        found = put_back(guess.logits, guess.crop, truth.shape)
        assert likeness[0] > likeness[1] and jaccard(found, truth) > 0.7


@torch.no_grad()
def test_a_sure_match_survives_another_white_balance(photos):
    matcher, scene = (
        load_matcher(MatchConfig(refine=False), Runtime()),
        read_folders(photos).scenes[0],
    )
    photo = scene.views["ego"](0)
    shown = (t["ego"].mask(0) for t in scene.tracks.values() if t["ego"].shows(0))
    asked, blue = max(shown, key=np.sum), (photo * (0.25, 0.5, 1)).astype(np.uint8)
    [match] = matcher(matcher.picture(photo), [asked], matcher.picture(blue))
    assert colour_overlap(photo, asked, blue, asked) < 0.3
    assert matcher.believes(match) and jaccard(match.mask, asked) > 0.7


@torch.no_grad()
def test_an_adapted_answer_is_kept_only_if_it_comes_home(photos, monkeypatch):
    cfg, scene = MatchConfig(refine=False), read_folders(photos).scenes[0]
    plain = load_matcher(cfg, Runtime())
    source, target = (plain.picture(scene.views[view](0)) for view in ("ego", "exo"))
    tracks = [t for t in scene.tracks.values() if t["ego"].shows(0) and t["exo"].shows(0)][:2]
    asked = [tracks[0]["ego"].mask(0)]
    [unadapted] = plain(source, asked, target)
    for track, kept in zip(tracks, (True, False), strict=True):
        logits = plain.query(track["exo"].mask(0), target.view) * 20 - 10
        doubtful = Prediction(logits, torch.tensor([-99.0]))  # its confidence tells it apart
        monkeypatch.setattr("inference.match.predict_with_ttt", lambda *_, answer=doubtful: answer)
        [match] = plain(source, asked, target, TTTConfig())
        assert match.confidence == pytest.approx(0 if kept else unadapted.confidence, abs=1e-6)
    assert unadapted.confidence > 0.5
