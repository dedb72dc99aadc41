"""The benchmark's video row: one object through one long video, against transformers' own SAM 2."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from common.masks import jaccard
from common.pixels import coverage
from common.runtime import Runtime
from formats import rle
from formats.folders import read_folders
from inference.follow import QUICK_SIZE, SamFootage
from inference.match import MatchConfig
from pretrained.sam import quietly, sam_input
from pretrained.sam_video import VideoSam
from pretrained.weights import locate
from render.dataset import rendered
from scripts.stopwatch import BenchFlags, Row

FRAMES = 300
FULL_MEMORY = 7  # frames after which each of the baseline's takes the same time


def there_and_back(frames: list[int], length: int) -> list[int]:
    loop = frames + frames[-2:0:-1]
    return [loop[i % len(loop)] for i in range(length)]


def published_sam(name: str) -> Any:
    """At all of transformers' defaults: 1024 pixels, 7 memories and float32."""
    import transformers

    with quietly(transformers.logging):
        return transformers.Sam2VideoModel.from_pretrained(locate(name))


def video_row(flags: BenchFlags, runtime: Runtime) -> Row:
    """The clip is played forwards and backwards. The baseline is timed on one frame of it."""
    import transformers

    scene = (read_folders(flags.clip) if flags.clip else rendered("demo videos")).scenes[0]
    tracks = [(camera, track) for _, camera, track in scene.each_track() if len(track.visible) > 2]
    if not tracks:
        raise UserError(f"{flags.clip} has no object with masks on several frames; add them")
    camera, track = tracks[0]
    order = there_and_back(track.known[track.known >= track.visible[0]].tolist(), FRAMES)
    photos = {frame: scene.views[camera](frame) for frame in sorted(set(order))}
    prompt = track.mask(order[0])

    def j(step: int, mask: np.ndarray) -> float:
        frame = order[step]
        return jaccard(mask, track.mask(frame) if track.shows(frame) else np.zeros_like(mask))

    sam = VideoSam(MatchConfig.sam, runtime, memories=4)
    our_masks: list[rle.RLE | None] = []

    @torch.no_grad()
    def ours() -> Tensor:
        times = np.arange(FRAMES) / 30
        footage = SamFootage(camera, lambda i: photos[order[i]], times, sam, QUICK_SIZE, quick=True)
        with runtime.autocast():
            our_masks[:] = [seen.mask for _, seen in footage.follow(0, prompt, range(1, FRAMES))]
        return torch.zeros(())

    model = published_sam(MatchConfig.sam).to(runtime.device)
    size = model.config.image_size
    session = transformers.Sam2VideoInferenceSession(
        inference_device=runtime.device, inference_state_device=runtime.device, dtype=torch.float32
    )
    session.add_mask_inputs(session.obj_id_to_idx(0), 0, coverage(prompt, size) > 0.5)
    session.obj_with_new_inputs.append(0)
    their_js: list[float] = []

    def one_more_frame() -> Tensor:
        step = len(their_js)
        image = sam_input(photos[order[step]], runtime.device, size)
        logits = F.interpolate(
            model(session, frame=image).pred_masks, prompt.shape, mode="bilinear"
        )
        their_js.append(j(step, (logits[0, 0] > 0).cpu().numpy()))
        return torch.zeros(())

    for _ in range(FULL_MEMORY):
        one_more_frame()

    def judge() -> dict[str, float]:
        masks = [rle.decode(mask) if mask else np.zeros_like(prompt) for mask in our_masks]
        our_js = [j(step, mask) for step, mask in enumerate(masks, start=1)]
        return {
            "ours_j": float(np.mean(our_js)),
            "ours_first_j": float(np.mean(our_js[: len(their_js) - 1])),
            "baseline_first_j": float(np.mean(their_js[1:])),
        }

    return Row(
        baseline=one_more_frame,
        ours=ours,
        scale_up=lambda frame_seconds, _: frame_seconds * (FRAMES - 1),
        judge=judge,
        note="the two first_j are on the few frames that the baseline did",
    )
