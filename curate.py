"""Sparse masks into dense ones (XTrack Sec. 5): label one frame a second, and get all thirty.

python curate.py --data DIR --out LABELS            then give LABELS to train.py as its --data
python curate.py --out LABELS --drop SCENE/OBJECT   reject a track; --redo makes it again

An anchor is a labelled frame, and a chunk is the frames between two anchors. SAM 2 carries each
anchor's mask through the chunk, so each frame has two candidates: 0 forwards and 1 backwards.
Where they agree, the frame is kept. Elsewhere a geometric check against the exo view and a semantic
check against the anchors choose one, or discard the frame.

A killed run resumes when the same command is typed again, on any number of processes.
"""

from common.startup import before_imports

if __name__ == "__main__":
    before_imports()

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from common.errors import UserError, run_script
from common.flags import Overrides, flag, override, parse
from common.masks import jaccard, refit
from common.pixels import coverage
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, Runtime, start
from formats import labels, rle
from formats.footage import Masklet
from formats.labels import KeptMasks, Label, Line, TrackJournal, Verdict, track_path
from formats.record import Scene, Track, is_ego
from formats.splits import describe, read_videos, recognise
from inference.follow import SamFootage, Windows
from pretrained.dino import DINOV3_VIT
from pretrained.features import FeatureExtractor
from pretrained.sam_video import VideoSam
from scoring.curation_report import earlier_failures, report
from scoring.plan import check_curation_flags, check_split_flags, earlier_flags, places
from scoring.sharing import share_out
from small.presets import SMALL_CURATION


@dataclass(frozen=True)
class CurateConfig:
    """Curation's networks (XTrack Sec. 5)"""

    sam: str = flag("facebook/sam2.1-hiera-large", "SAM 2, by hub name or path")
    size: int = flag(1024, "SAM 2's input size; a multiple of 32", least=256, most=2048)
    memories: int = flag(7, "frames that SAM 2 remembers", least=2, most=7)
    quick: bool = flag(False, "spare SAM 2 work, by windows and optical flow; not in the paper")
    vggt: str = flag("facebook/VGGT-1B", "non-commercial weights; 'none' uses --dino in its place")
    vggt_layer: int = flag(-1, "whose features to compare; the paper omits it", least=-24, most=23)
    dino: str = flag(DINOV3_VIT, "the ViT of the semantic check")
    longest: int = flag(300, "anchors more frames apart are left as they are", least=2, most=599)


@dataclass(frozen=True)
class VerifyConfig:
    """Curation's checks; the paper gives no thresholds, and `crossview calibrate` measures them"""

    agree_above: float = flag(0.7, "IoU of the two passes from which a chunk is reliable", most=1)
    geometric: bool = flag(True, "check a doubtful ego mask against the exo view")
    geometric_above: float = flag(0.3, "the score that it needs there", most=1)
    semantic: bool = flag(True, "check a doubtful mask against its anchors")
    semantic_above: float = flag(0.75, "the cosine that it needs there", most=1)


# 1. Bidirectional propagation. A masklet is one object's masks in some frames of one video.


class Chunk(NamedTuple):
    """One object between two anchors."""

    start: int  # the anchors' frames
    stop: int
    object: str

    @property
    def frames(self) -> range:
        return range(self.start + 1, self.stop)


class Anchor(NamedTuple):
    frame: int
    mask: np.ndarray


def list_chunks(scene: Scene, camera: str, longest: int) -> list[Chunk]:
    """In the order of time, so that objects with the same anchors share SAM 2's cached features."""
    chunks = []
    for name, tracks in scene.tracks.items():
        if camera in tracks:
            for first, last in pairwise(tracks[camera].labelled.tolist()):
                if 1 < last - first <= longest:
                    chunks.append(Chunk(first, last, name))
    return sorted(chunks)


def prompt_frames(track: Track, chunk: Chunk) -> list[int | None]:
    """The anchors that start the forward and the backward pass; None for one without the object.

    If neither has the object, it may yet pass through between them. Then one pass starts from the
    nearest anchor that has it.
    """
    forward = chunk.start if track.shows(chunk.start) else None
    backward = chunk.stop if track.shows(chunk.stop) else None
    if forward is not None or backward is not None or not len(track.visible):
        return [forward, backward]
    middle = (chunk.start + chunk.stop) / 2
    closest = int(track.visible[np.abs(track.visible - middle).argmin()])
    return [None, closest] if closest > chunk.start else [closest, None]


def both_ways(footage: SamFootage, anchors: list[Anchor | None], frames: range) -> list[Masklet]:
    """SAM 2's forward pass and its backward one. A pass without an anchor is empty."""
    passes = [Masklet(footage, frames), Masklet(footage, frames)]
    shared: Windows = {}  # so that a frame is encoded once for both
    for masklet, anchor, order in zip(passes, anchors, [frames, frames[::-1]], strict=True):
        if anchor:
            for frame, seen in footage.follow(anchor.frame, anchor.mask, order, shared=shared):
                masklet.put(frame, seen)
    return passes


# 2. Agreement between the two passes (appendix, "Unreliable Chunk Selection Details").


def frame_agreement(forward: np.ndarray, backward: np.ndarray) -> float | None:
    """Their IoU, or None where both are empty."""
    return jaccard(forward, backward) if forward.any() or backward.any() else None


def unless_lost(agreements: list[float | None], passes: int) -> list[float | None]:
    """The agreements, or all 0 if the object was lost. passes: how many had an anchor.

    A chunk that is empty throughout means "not visible" only if there was exactly one. With two,
    the object is at both anchors, so it was lost, not hidden. With none, SAM 2 never looked.
    """
    lost = passes != 1 and all(a is None for a in agreements)
    return [0.0 if lost else a for a in agreements]


def chunk_agreement(agreements: list[float | None]) -> float:
    """The mean IoU. Empty frames are left out, or a long absence would hide a failure."""
    ious = [a for a in agreements if a is not None]
    return float(np.mean(ious)) if ious else 1.0


def unreliable_frames(agreements: list[float | None], cfg: VerifyConfig) -> list[int]:
    """The paper's unreliable segments: the indices in the chunk at which the passes disagree.

    The paper keeps all of a reliable chunk. We still doubt its frames that agree by less than half,
    where the candidates cannot both be right.
    """
    reliable = chunk_agreement(agreements) >= cfg.agree_above
    needed = min(0.5, cfg.agree_above) if reliable else cfg.agree_above
    return [i for i, a in enumerate(agreements) if a is not None and a < needed]


# 3. The two checks: cross-view geometric verification, and within-view semantic verification.
# Features are (D, h, w), and a cover is a mask's share (h, w) of each patch.


def cover_of(mask: np.ndarray, features: Tensor) -> Tensor:
    return coverage(mask, features.shape[1:])[0, 0]


def region_feature(features: Tensor, cover: Tensor) -> Tensor:
    """Mask-aware average pooling: (D,), of length 1."""
    pooled = (F.normalize(features, dim=0) * cover).sum((1, 2))
    return F.normalize(pooled, dim=0)


def standardised(features: Tensor) -> Tensor:
    """Each channel with mean 0 and deviation 1 over the picture.

    VGGT's layers are not normalised. What all its patches share would give any two regions a high
    cosine, and so every candidate would pass.
    """
    deviation, mean = torch.std_mean(features, dim=(1, 2), keepdim=True)
    return (features - mean) / deviation.clamp(min=1e-6)


def geometric_score(ego: Tensor, candidate: Tensor, reference: Tensor) -> float:
    """How well an ego candidate matches the exo mask: (similarity + spatial consistency) / 2.

    The paper defines neither consistency nor how the two combine. Our consistency is the share of
    the candidate's patches that are more like the reference than 95% of those outside it are, so
    one lucky patch is not enough.
    ego: VGGT's features. candidate: a cover. reference: (D,), the exo region's feature.
    """
    similarity = region_feature(ego, candidate) @ reference
    dense = (F.normalize(ego, dim=0) * reference[:, None, None]).sum(0)  # (h, w), cosines
    outside = dense[candidate == 0]
    background = outside.quantile(0.95) if len(outside) else -1
    stands_out = dense > background  # (h, w)
    consistency = (stands_out * candidate).sum() / candidate.sum().clamp(min=1e-6)
    return float(similarity + consistency) / 2


def semantic_score(candidate: Tensor, anchors: list[Tensor]) -> float:
    """The cosine to the more similar of the anchors. All are DINO's region features, (D,)."""
    return max(float(candidate @ anchor) for anchor in anchors)


# 4. The decision.

Scores = tuple[float | None, float | None]  # one for each candidate; None for an empty one
NO_SCORES: Scores = None, None


class Evidence(NamedTuple):
    """What is known of one frame. Only an unreliable one is scored."""

    agreement: float | None
    geometric: Scores = NO_SCORES  # scored only in an ego view, if an exo view shows the object
    semantic: Scores = NO_SCORES


def best_candidate(scores: Scores, above: float) -> int | None:
    """The one with the higher score, if that is above the threshold."""
    passing = [(score, i) for i, score in enumerate(scores) if score is not None and score > above]
    if not passing:
        return None
    _, best = max(passing)
    return best


def choose(frame: Evidence, cfg: VerifyConfig) -> int | None:
    """An unreliable frame's candidate to keep, or None to discard the frame."""
    if cfg.geometric and frame.geometric != NO_SCORES:
        # The exo view chooses, and the anchors may refuse its choice.
        chosen = best_candidate(frame.geometric, cfg.geometric_above)
        if chosen is None or not cfg.semantic:
            return chosen
        score = frame.semantic[chosen]
        return chosen if score is not None and score > cfg.semantic_above else None
    # The paper's fallback, without an exo mask: the anchors alone choose. Where both candidates
    # fail, it discards the whole segment; we discard only the frames that fail.
    return best_candidate(frame.semantic, cfg.semantic_above) if cfg.semantic else None


def decide(chunk: list[Evidence], cfg: VerifyConfig) -> list[tuple[Verdict, int | None]]:
    """Each frame's verdict and candidate. The paper does not say which a reliable frame keeps."""
    unreliable = unreliable_frames([frame.agreement for frame in chunk], cfg)
    decisions: list[tuple[Verdict, int | None]] = []
    for i, frame in enumerate(chunk):
        if i in unreliable:
            chosen = choose(frame, cfg)
            decisions.append(("discarded" if chosen is None else "repaired", chosen))
        else:
            from_nearer_anchor = 0 if i < len(chunk) / 2 else 1
            decisions.append(("kept", from_nearer_anchor))
    return decisions


# The four steps together, with their networks.

ExoMasks = dict[tuple[str, str], KeptMasks]  # what is curated so far, by exo camera and object


def exo_first(scene: Scene) -> list[str]:
    """The fixed cameras are the steadier, and are the others' reference.

    The paper trusts their propagation as it is. We curate it too, without the geometric check.
    """
    return sorted(scene.views, key=is_ego)


def exo_reference(exo: ExoMasks, name: str, frame: int) -> tuple[str, np.ndarray] | None:
    """An exo camera that shows this object in this frame, and its mask there."""
    for (camera, other), masks in exo.items():
        mask = masks(frame) if other == name else None
        if mask:
            return camera, rle.decode(mask)
    return None


def score_each(candidates: list[np.ndarray], score: Callable[[np.ndarray], float]) -> Scores:
    forward, backward = candidates
    forward_score = score(forward) if forward.any() else None
    backward_score = score(backward) if backward.any() else None
    return forward_score, backward_score


class Propagator:
    """Steps 1 to 3: runs SAM 2, VGGT and DINO to gather the evidence for `decide`."""

    def __init__(self, cfg: CurateConfig, checks: VerifyConfig, runtime: Runtime) -> None:
        self.cfg = cfg
        self.checks = checks
        self.runtime = runtime
        self.sam = VideoSam(cfg.sam, runtime.int8_only_if(cfg.quick), cfg.memories)
        vggt = cfg.vggt if checks.geometric and cfg.vggt != "none" else None
        self.features = FeatureExtractor(cfg.dino, vggt, cfg.vggt_layer, runtime.device)

    def appearance(self, photo: np.ndarray, mask: np.ndarray) -> Tensor:
        """DINO's region feature (D,) of a mask, from a crop round it, for the semantic check."""
        features, mask_in_crop = self.features.around(photo, mask)
        return region_feature(features, cover_of(mask_in_crop, features))

    def examine(
        self, scene: Scene, camera: str, chunks: list[Chunk], exo: ExoMasks
    ) -> Iterator[tuple[Chunk, list[Masklet], list[Evidence]]]:
        """Each chunk of one camera, with its two passes and the evidence on each frame."""
        read = scene.views[camera]
        no_times = np.zeros(0)  # the cameras are in step, so frames need no clock
        footage = SamFootage(camera, read, no_times, self.sam, self.cfg.size, self.cfg.quick)

        @lru_cache(maxsize=32)  # one run of VGGT serves both candidates and every object
        def both_views(frame: int, exo_camera: str) -> list[Tensor]:
            features = self.features.across(read(frame), scene.views[exo_camera](frame))
            return [standardised(view) for view in features] if self.features.vggt else features

        def geometric(name: str, frame: int, candidates: list[np.ndarray]) -> Scores:
            wanted = self.checks.geometric and is_ego(camera)
            seen = exo_reference(exo, name, frame) if wanted else None
            if not seen:
                return NO_SCORES
            exo_camera, exo_mask = seen
            ego_features, exo_features = both_views(frame, exo_camera)
            reference = region_feature(exo_features, cover_of(exo_mask, exo_features))
            return score_each(
                candidates,
                lambda mask: geometric_score(ego_features, cover_of(mask, ego_features), reference),
            )

        def semantic(frame: int, candidates: list[np.ndarray], anchors: list[Tensor]) -> Scores:
            photo = read(frame)
            return score_each(
                candidates, lambda mask: semantic_score(self.appearance(photo, mask), anchors)
            )

        for chunk in chunks:
            track = scene.tracks[chunk.object][camera]
            anchors = [
                None if frame is None else Anchor(frame, refit(track.mask(frame), *footage.shape))
                for frame in prompt_frames(track, chunk)
            ]
            prompted = [anchor for anchor in anchors if anchor]
            with torch.no_grad(), self.runtime.autocast():
                # 1. Propagation.
                forward, backward = both_ways(footage, anchors, chunk.frames)

                # 2. Agreement.
                agreements = [frame_agreement(forward[i], backward[i]) for i in chunk.frames]
                agreements = unless_lost(agreements, len(prompted))
                evidence = [Evidence(agreement) for agreement in agreements]
                unreliable = unreliable_frames(agreements, self.checks)

                # 3. The two checks, on the unreliable frames alone.
                if unreliable:
                    appearances = [self.appearance(read(a.frame), a.mask) for a in prompted]
                for i in unreliable:
                    frame = chunk.frames[i]
                    candidates = [forward[frame], backward[frame]]
                    evidence[i] = Evidence(
                        agreements[i],
                        geometric(chunk.object, frame, candidates),
                        semantic(frame, candidates, appearances),
                    )
            yield chunk, [forward, backward], evidence


def to_line(
    chunk: Chunk, passes: list[Masklet], evidence: list[Evidence], checks: VerifyConfig
) -> Line:
    """Step 4: decide on a chunk's frames. Returns them as one line of their track's file."""

    def short(score: float | None) -> float | None:
        return None if score is None else round(score, 3)

    rows = []
    decisions = decide(evidence, checks)
    for frame, seen, (verdict, chosen) in zip(chunk.frames, evidence, decisions, strict=True):
        mask = None if chosen is None else passes[chosen].found.get(frame)
        geometric = [short(score) for score in seen.geometric]
        semantic = [short(score) for score in seen.semantic]
        counts = mask["counts"] if mask else None  # its run-length encoding
        rows.append(Label(frame, verdict, short(seen.agreement), geometric, semantic, counts))
    overall = round(chunk_agreement([seen.agreement for seen in evidence]), 3)
    return Line(chunk.start, chunk.stop, overall, list(passes[0].footage.shape), rows)


def curate_scene(propagator: Propagator, scene: Scene, out: Path, again: bool, bar: tqdm) -> None:
    """Each chunk is added to its track's journal as it is done, so that a killed run can resume.

    again: replace the tracks that are finished already, even if their inputs are the same.
    """
    headings = labels.headings(scene, vars(propagator.cfg) | vars(propagator.checks))
    labels.remove_outdated(out, headings.values())
    exo: ExoMasks = {}
    for camera in exo_first(scene):
        chunks = list_chunks(scene, camera, propagator.cfg.longest)
        paths = {c.object: track_path(out, scene.name, camera, c.object) for c in chunks}
        journals = {
            name: TrackJournal(path, headings[name, camera])
            for name, path in paths.items()
            if again or not path.exists()
        }
        unfinished = [chunk for chunk in chunks if chunk.object in journals]
        to_do = [chunk for chunk in unfinished if chunk.start not in journals[chunk.object].done]
        bar.update(len(chunks) - len(to_do))
        for chunk, passes, evidence in propagator.examine(scene, camera, to_do, exo):
            journals[chunk.object].add(to_line(chunk, passes, evidence, propagator.checks))
            bar.update()
        for journal in journals.values():
            journal.finish()
        if not is_ego(camera):
            exo |= {(camera, name): labels.look_up(path) for name, path in paths.items()}


def count_chunks(scenes: list[Scene], longest: int) -> int:
    return sum(len(list_chunks(s, camera, longest)) for s in scenes for camera in s.views)


# The command.

OUTPUTS = [labels.MANIFEST, "labels", "masks", "report.json", "report.png"]
CURATE_PRESETS: dict[str, Overrides] = {"paper": {}, "small": SMALL_CURATION}


@dataclass(frozen=True)
class CurateFlags:
    """What to curate"""

    data: Path | None = flag(None, "videos in the folder layout, or Ego-Exo4D as downloaded")
    splits: Path | None = flag(None, "the Ego-Exo4D benchmark's split.json")
    split: tuple[Literal["train", "val", "test"], ...] = flag(
        (), "of Ego-Exo4D; repeatable (default: train and val)"
    )
    preset: Literal["small", "paper"] | None = flag(None, "default: small, or for Ego-Exo4D paper")
    save_masks: bool = flag(False, "also write each mask that is kept as a PNG")
    drop: tuple[str, ...] = flag((), "SCENE[/OBJECT] to reject in --out, leaving only its anchors")
    redo: tuple[str, ...] = flag((), "SCENE[/OBJECT] to make again in --out, with any new settings")


def curate(
    propagator: Propagator, scenes: list[Scene], flags: CurateFlags, out: Path
) -> dict[str, str]:
    """The ranks share the scenes. Returns why any failed."""

    def work(scene: Scene, bar: tqdm) -> str | None:
        try:
            curate_scene(propagator, scene, out, bool(flags.redo), bar)
            if flags.save_masks:
                labels.write_masks(scene, out)
        except UserError as error:
            tqdm.write(f"skipping the rest of {scene.name}: {error}")
            return f"damaged: {error}"
        return None

    def size(scene: Scene) -> int:
        return count_chunks([scene], propagator.cfg.longest)

    faults = share_out(scenes, work, size, propagator.runtime)
    return {scene.name: fault for scene, fault in zip(scenes, faults, strict=True) if fault}


def main() -> None:
    given = parse(__doc__, CurateFlags, CurateConfig, VerifyConfig, OutputConfig, DeviceConfig)
    amend = "drop" in given or "redo" in given
    typed = earlier_flags(given, vars(CurateFlags())) | given if amend else given
    flags = override(CurateFlags(), typed)
    output = override(OutputConfig(), typed)
    if not flags.data:
        raise UserError("give --data: videos with masks on some of their frames")
    preset = flags.preset or ("paper" if recognise(flags.data) == "download" else "small")
    cfg = override(CurateConfig(), CURATE_PRESETS[preset], typed)
    checks = override(VerifyConfig(), CURATE_PRESETS[preset], typed)

    split = read_videos(flags.data, flags.split or ("train", "val"), flags.splits)
    check_split_flags(given, split)
    check_curation_flags(given, vars(cfg) | vars(checks))
    if not count_chunks(split.scenes, cfg.longest) and not labels.are_dense(split):
        why = next(iter(split.skipped.values()), f"label two frames 2 to {cfg.longest} apart")
        raise UserError(f"{flags.data} has no frames between anchors to fill in; {why}")
    dropped = labels.named_tracks(split, flags.drop)
    scenes = labels.named_tracks(split, flags.redo) if amend else split.scenes

    with start(override(DeviceConfig(), typed)) as runtime:
        runtime.print0(f"data: {describe(split)}\npreset: {preset}")
        runtime.print0(f"weights: {cfg.sam}, {cfg.dino}, VGGT {cfg.vggt}\ndevice: {runtime}")
        propagator = Propagator(cfg, checks, runtime) if scenes else None
        settings = vars(flags) | vars(cfg) | vars(checks) | {"data": flags.data.resolve()}
        contents = places([flags.data], flags.splits)
        with open_run(
            output, "curate", settings, OUTPUTS, [flags.data], runtime, amend, contents
        ) as out:
            runtime.print0(f"out: {out}")
            if runtime.is_main and not amend:
                labels.write_manifest(out, flags.data, flags.splits)
            if amend:
                split.skipped |= earlier_failures(out, scenes)
            if propagator:
                split.skipped |= curate(propagator, scenes, flags, out)
            if runtime.is_main:
                for scene in dropped:
                    labels.drop(scene, out)
                    if flags.save_masks:
                        labels.write_masks(scene, out)
                print(report(split, out))


if __name__ == "__main__":
    run_script(main)
