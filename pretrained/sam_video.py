"""SAM 2 through videos, with each frame encoded once for every object and both directions."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.files import cache_folder, writing
from common.pixels import coverage
from formats.footage import Footage
from pretrained.sam import SIZE, load_sam, sam_input

KEPT = 600  # frames whose SAM 2 features wait on disk for other objects and the way back
READ_BACK = 16  # frames decoded together when time runs backwards, since video only plays forwards


class VideoSam:
    def __init__(
        self, name: str, device: torch.device, memories: int = 7, size: int = SIZE
    ) -> None:
        """memories: frames that each step attends to, the prompt's included. SAM 2's own is 7."""
        self.model = load_sam(name, "Sam2VideoModel", size).to(device)
        self.model.num_maskmem = memories
        self.device = device
        self.size = size
        self.shapes: list[torch.Size] = []
        self.positions: list[Tensor] = []  # nine tenths of a frame's encoding, and always the same

    def encode(self, photo: np.ndarray) -> Tensor:
        """A frame's features, for any object and either direction: 2 MB of float16, flat."""
        image = sam_input(photo, self.device, self.size)  # (1, 3, size, size)
        out = self.model.get_image_features(image, return_dict=True)
        self.shapes = [f.shape for f in out.fpn_hidden_states]
        self.positions = out.fpn_position_encoding
        return torch.cat([f.flatten() for f in out.fpn_hidden_states]).half()

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """What `encode` gave, as the levels of the feature pyramid again."""
        parts = flat.to(self.device).float().split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def track(self, frames: Iterable[Tensor], prompt: np.ndarray) -> Iterator[Tensor]:
        """Follow the object that `prompt` marks in the first of some encoded frames.

        Yields logits (size / 4, size / 4) for each later frame; all negative where it is absent.
        SAM 2 knows only their order, so frames may run backwards or skip.
        """
        from transformers import Sam2VideoInferenceSession

        session = Sam2VideoInferenceSession(
            inference_device=self.device, inference_state_device=self.device, dtype=torch.float32
        )
        cover = coverage(prompt, self.size)  # (1, 1, size, size)
        session.add_mask_inputs(session.obj_id_to_idx(0), 0, cover > cover.max() / 2)
        session.obj_with_new_inputs.append(0)
        for step, flat in enumerate(frames):
            features = {"vision_feats": self.unflatten(flat), "vision_pos_embeds": self.positions}
            session.cache.cache_vision_features(step, features)
            # Any `frame` selects the streaming mode; the cached features are read in its place.
            out = self.model(session, frame_idx=step, frame=torch.empty(0))
            stale = step - self.model.config.max_object_pointers_in_encoder  # never read again
            recent = session.output_dict_per_obj[0]["non_cond_frame_outputs"]
            for store in (recent, session.frames_tracked_per_obj[0], session.processed_frames):
                store.pop(stale, None)
            if step > 0:
                yield out.pred_masks[0, 0].float().cpu()


class SamFootage(Footage):
    """Memory does not grow with its length: `kept` frames' features wait in a file."""

    def __init__(
        self,
        name: str,
        read: Callable[[int], np.ndarray],
        times: np.ndarray,
        sam: VideoSam,
        kept: int = KEPT,
    ) -> None:
        super().__init__(name, read, times)
        self.sam = sam
        self.kept = kept
        with writing(cache_folder()):
            cache_folder().mkdir(parents=True, exist_ok=True)
            self.store = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self.store.close)
        self.held: dict[int, int] = {}  # slot in the file, which is a ring buffer -> frame
        self.slot_bytes = 0

    def holds(self, frame: int) -> bool:
        return self.held.get(frame % self.kept) == frame

    def encode_and_store(self, frame: int) -> None:
        flat = self.sam.encode(self.read(frame)).cpu().numpy()
        slot = frame % self.kept
        self.slot_bytes = flat.nbytes
        self.held[slot] = frame
        with writing(cache_folder()):
            self.store.seek(slot * self.slot_bytes)
            self.store.write(flat.data)

    def features(self, frame: int, backwards: bool = False) -> Tensor:
        if not self.holds(frame):
            first = max(0, frame - READ_BACK + 1) if backwards else frame
            for i in range(first, frame + 1):
                if not self.holds(i):
                    self.encode_and_store(i)
        slot = frame % self.kept
        self.store.seek(slot * self.slot_bytes)
        stored = bytearray(self.store.read(self.slot_bytes))
        return torch.frombuffer(stored, dtype=torch.float16)

    def follow(self, start: int, mask: np.ndarray, frames: Iterable[int]) -> Iterator[np.ndarray]:
        """The masks in `frames` of the object that `mask` marks in frame `start`."""
        encoded = (self.features(i, backwards=i < start) for i in chain([start], frames))
        for logits in self.sam.track(encoded, mask):
            logits = F.interpolate(logits[None, None], self.shape, mode="bilinear")  # (1, 1, H, W)
            yield (logits[0, 0] > 0).numpy()
