"""SAM 2 from one frame to the next: transformers' networks, with the memory kept here.

Its own session holds whole frames of one size. inference/follow.py shows it windows of them too.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.runtime import Runtime
from pretrained.sam import load_sam, sam_input

POINTERS = 16  # frames whose pointers are read, the prompt's included
GONE = -1024.0  # the logit of every pixel, where the object is not visible
Features = list[Tensor]  # (1, C, h, w), at 1/4, 1/8 and 1/16 of the input's size


class Trace(NamedTuple):
    """What SAM 2 remembers of an object in one frame."""

    places: Tensor  # (1, 64, h, w): the frame's features, fused with the mask
    pointer: Tensor  # (256,): the object as one vector


@dataclass
class Memory:
    prompt: Trace
    recent: deque[Trace] = field(default_factory=lambda: deque(maxlen=POINTERS - 1))  # newest first
    age: int = 1  # steps from the prompt to the next frame

    def add(self, trace: Trace) -> None:
        self.recent.appendleft(trace)
        self.age += 1


class Outline(NamedTuple):
    logits: Tensor  # (1, 1, size / 4, size / 4)
    presence: Tensor  # a logit, that the object is visible
    quality: Tensor  # SAM's guess at the mask's IoU
    pointer: Tensor


class VideoSam:
    def __init__(self, name: str, runtime: Runtime, memories: int = 7) -> None:
        """memories: frames that each step attends to, the prompt's included. SAM 2's own is 7."""
        self.name = name
        self.dtype = runtime.dtype
        self.device = runtime.device
        self.memories = memories

    @cached_property
    def model(self) -> Any:
        """Photos never need it, nor does a run whose answers are all kept."""
        return load_sam(self.name, "Sam2VideoModel", dtype=self.dtype).to(self.device)

    def encode(self, photo: np.ndarray, size: int) -> Features:
        """For any object, and either direction of time."""
        decoder = self.model.mask_decoder
        image = sam_input(photo, self.device, size)  # (1, 3, size, size)
        fine, middle, coarse = self.model.vision_encoder(image).fpn_hidden_states
        return [decoder.conv_s0(fine), decoder.conv_s1(middle), coarse]

    def prompt(self, features: Features, mask: Tensor) -> Trace:
        """Of a mask that is given: (1, 1, size, size) bool."""
        mask = mask.to(self.device).float()
        hint = self.model.mask_downsample(mask)  # (1, 1, size / 4, size / 4)
        pointer = self.decode(features, features[-1], hint).pointer
        return Trace(self.fuse(features, mask), pointer)

    def find(self, features: Features, memory: Memory) -> Outline:
        return self.decode(features, self.recall(features[-1], memory))

    def nothing(self, outline: Outline) -> Outline:
        """As if SAM 2 had said that the object is not visible."""
        gone = torch.full_like(outline.logits, GONE)
        return Outline(
            gone, -outline.presence.abs(), outline.quality, self.model.no_object_pointer[0]
        )

    def trace(self, features: Features, outline: Outline) -> Trace:
        logits = F.interpolate(outline.logits, scale_factor=4, mode="bilinear")
        hidden = (outline.presence <= 0) * self.model.occlusion_spatial_embedding_parameter
        return Trace(
            self.fuse(features, logits.sigmoid()) + hidden[..., None, None], outline.pointer
        )

    def fuse(self, features: Features, mask: Tensor) -> Tensor:
        cfg = self.model.config
        mask = mask * cfg.sigmoid_scale_for_mem_enc + cfg.sigmoid_bias_for_mem_enc
        places, _ = self.model.memory_encoder(features[-1], mask)
        return places

    def recall(self, coarse: Tensor, memory: Memory) -> Tensor:
        """The frame's features (1, 256, h, w), after they have attended to the memory."""
        from transformers.models.sam2_video.modeling_sam2_video import get_1d_sine_pe

        model = self.model
        shape = coarse.shape
        recent = list(memory.recent)

        # Each remembered frame is a grid of tokens, brought to this frame's size, which are told
        # their place and their age.
        frames = [memory.prompt, *recent[: self.memories - 1]]
        place = as_tokens(model.memory_encoder.position_encoding(shape, self.device, coarse.dtype))
        ages = model.memory_temporal_positional_encoding  # the prompt's is the last
        keys = [as_tokens(F.interpolate(t.places, shape[2:], mode="bilinear")) for t in frames]
        positions = [place + ages[i - 1] for i in range(len(frames))]

        # Each pointer is four more tokens.
        pointers = torch.stack([trace.pointer for trace in [memory.prompt, *recent]])  # (P, 256)
        steps_ago = torch.tensor([memory.age, *range(1, len(pointers))], device=self.device)
        when = get_1d_sine_pe(steps_ago / (POINTERS - 1), pointers.shape[1])
        when = model.temporal_positional_encoding_projection_layer(when)  # (P, 64)
        keys.append(pointers.view(-1, 1, when.shape[1]))
        positions.append(when.repeat_interleave(4, dim=0)[:, None])

        rows, columns = (torch.arange(n, device=self.device) for n in shape[2:])
        model.memory_attention.position_ids = torch.cartesian_prod(rows, columns).flip(1)  # x, y
        here = model.vision_encoder.neck.position_encoding(shape, self.device, coarse.dtype)
        tokens = model.memory_attention(
            as_tokens(coarse), torch.cat(keys), as_tokens(here), torch.cat(positions), len(keys[-1])
        )
        return tokens[0, 0].T.reshape(shape)

    def decode(self, features: Features, coarse: Tensor, hint: Tensor | None = None) -> Outline:
        """The best of SAM 2's three masks. hint: a mask to go by, in place of the memory."""
        model = self.model
        model.prompt_encoder.image_embedding_size = coarse.shape[2:]
        no_point = torch.zeros(1, 1, 1, 2, device=self.device)
        no_label = torch.full((1, 1, 1), -1, device=self.device)
        sparse, dense = model.prompt_encoder(no_point, no_label, None, hint)
        places = model.get_image_wide_positional_embeddings()
        logits, quality, tokens, presence = model.mask_decoder(
            coarse, places, sparse, dense, True, features[:2]
        )
        best = quality.flatten().argmax(keepdim=True)
        presence = presence.float().squeeze()
        pointer = model.object_pointer_proj(tokens[0, 0, best])
        return Outline(
            logits=torch.where(presence > 0, logits[0, :, best].float(), GONE),
            presence=presence,
            quality=quality.max().float(),
            pointer=torch.where(presence > 0, pointer, model.no_object_pointer)[0],
        )


def as_tokens(grid: Tensor) -> Tensor:
    """(1, C, h, w) -> (h * w, 1, C)."""
    return grid.flatten(2).permute(2, 0, 1)
