"""SAM 2 on pictures and videos, through transformers, without its processors' torchvision."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from errors import Refusal
from formats.files import read_json
from pixels import coverage, image_tensor
from pretrained.attention import attention
from pretrained.dino import normalise
from pretrained.weights import locate, read_safetensors

SIZE = 512  # SAM 2 was trained at 1024, and tracks nearly as well at a fifth of the cost


def sam_attention(
    _: object, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
) -> Any:
    """Our attention in transformers' form. SAM 2 masks nothing, and scales as usual."""
    return attention(query, key, value).transpose(1, 2).contiguous(), None


def feature_sizes(size: int) -> list[list[int]]:
    return [[size // n] * 2 for n in (4, 8, 16)]


def load_sam(name: str, kind: str, size: int = SIZE) -> Any:
    """kind: Sam2Model or Sam2VideoModel. Both load from the same files."""
    if size % 256:
        raise Refusal(f"SAM 2 cannot work at {size} pixels; give --size a multiple of 256")
    folder = locate(name)
    settings = read_json(folder / "config.json")
    if settings.get("model_type") not in ("sam2", "sam2_video"):
        raise Refusal(f"{name} is of another architecture; give --sam a SAM 2 model")
    read_safetensors(folder / "model.safetensors")  # names a missing or short file in one line
    import transformers  # takes seconds

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network = getattr(transformers, kind)
    config = network.config_class.from_pretrained(folder)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.vision_config.backbone_config.image_size = [size, size]
    config.vision_config.backbone_feature_sizes = feature_sizes(size)
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    transformers.AttentionInterface.register("crossview", sam_attention)
    model, report = network.from_pretrained(
        folder, config=config, output_loading_info=True, attn_implementation="crossview"
    )
    if report["missing_keys"]:
        raise Refusal(
            f"{name} is of another architecture: {min(report['missing_keys'])} is missing"
        )
    return model.eval().requires_grad_(False)


def sam_input(photo: np.ndarray, device: torch.device, size: int = SIZE) -> Tensor:
    """(H, W, 3) uint8 -> (1, 3, size, size). SAM 2 stretches its input to a square."""
    square = np.array(Image.fromarray(photo).resize((size, size), Image.Resampling.BILINEAR))
    return normalise(image_tensor(square, device))


class Sam:
    def __init__(self, name: str, device: torch.device) -> None:
        self.model, self.device = load_sam(name, "Sam2Model").to(device), device

    def embed(self, photo: np.ndarray, size: int = SIZE) -> list[Tensor]:
        """The weights fit any size, but transformers must be told of it."""
        self.model.backbone_feature_sizes = feature_sizes(size)
        self.model.prompt_encoder.image_embedding_size = size // 16, size // 16
        return self.model.get_image_embeddings(sam_input(photo, self.device, size))

    def propose(
        self,
        embedding: list[Tensor],
        box: np.ndarray | None = None,
        points: np.ndarray | None = None,
        several: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Candidate masks as logits (K, size / 4, size / 4), and SAM's guess at each one's IoU.

        embedding: the last that was made.
        box: (2, 2), its corners. points: (n, 2). Both are shares of the picture's sides.
        """
        prompts = {}
        if box is not None:
            prompts["input_boxes"] = torch.tensor(box * SIZE).float().view(1, 1, 4)
        if points is not None:
            prompts["input_points"] = torch.tensor(points * SIZE).float().view(1, 1, -1, 2)
            prompts["input_labels"] = torch.ones(1, 1, len(points), dtype=torch.int)
        prompts = {key: value.to(self.device) for key, value in prompts.items()}
        out = self.model(image_embeddings=embedding, multimask_output=several, **prompts)
        return out.pred_masks[0, 0].float().cpu(), out.iou_scores[0, 0].float().cpu()


@lru_cache(maxsize=1)  # a user's box and the sharpening share one
def load_image_sam(name: str, device: torch.device) -> Sam:
    return Sam(name, device)


class VideoSam:
    def __init__(
        self, name: str, device: torch.device, memories: int = 7, size: int = SIZE
    ) -> None:
        """memories: frames that each step attends to, the prompt's included. SAM 2's own is 7."""
        self.model = load_sam(name, "Sam2VideoModel", size).to(device)
        self.device, self.size, self.model.num_maskmem = device, size, memories
        self.shapes: list[torch.Size] = []
        self.positions: list[Tensor] = []  # nine tenths of a frame's encoding, and always the same

    def encode(self, photo: np.ndarray) -> Tensor:
        """A frame's features, for any object and either direction: 2 MB of float16, flat."""
        out = self.model.get_image_features(
            sam_input(photo, self.device, self.size), return_dict=True
        )
        self.shapes = [f.shape for f in out.fpn_hidden_states]
        self.positions = out.fpn_position_encoding
        return torch.cat([f.flatten() for f in out.fpn_hidden_states]).half()

    def track(self, frames: Iterable[Tensor], prompt: np.ndarray) -> Iterator[Tensor]:
        """Follow the object that `prompt` marks in the first of some encoded frames.

        Yields logits (size / 4, size / 4) for each later frame; all negative where it is absent.
        SAM 2 knows only their order, so frames may run backwards or skip.
        """
        from transformers import Sam2VideoInferenceSession

        session = Sam2VideoInferenceSession(
            inference_device=self.device, inference_state_device=self.device, dtype=torch.float32
        )
        cover = coverage(prompt, self.size)
        session.add_mask_inputs(session.obj_id_to_idx(0), 0, cover > cover.max() / 2)
        session.obj_with_new_inputs.append(0)
        for step, flat in enumerate(frames):
            parts = flat.to(self.device).float().split([shape.numel() for shape in self.shapes])
            maps = [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]
            session.cache.cache_vision_features(
                step, {"vision_feats": maps, "vision_pos_embeds": self.positions}
            )
            # Any `frame` selects the streaming mode; the cached features are read in its place.
            out = self.model(session, frame_idx=step, frame=torch.empty(0))
            stale = step - self.model.config.max_object_pointers_in_encoder  # never read again
            recent = session.output_dict_per_obj[0]["non_cond_frame_outputs"]
            for store in (recent, session.frames_tracked_per_obj[0], session.processed_frames):
                store.pop(stale, None)
            if step:
                yield out.pred_masks[0, 0].float().cpu()
