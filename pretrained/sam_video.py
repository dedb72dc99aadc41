"""SAM 2 from one frame to the next: transformers' networks, with the memory kept here.

Its own session holds whole frames of one size. inference/follow.py shows it windows of them too.
Nothing here changes the model or waits for the device, so threads and CUDA graphs can share it.
"""

from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.gpu import Replayed
from common.runtime import Runtime
from pretrained.attention import attention
from pretrained.linear import allow_int8
from pretrained.sam import Features, MaskDecoder, image_features, load_sam, sam_input, token_places

POINTERS = 16  # frames whose pointers are read, the prompt's included
GONE = -1024.0  # the logit of every pixel, where the object is not visible


class Trace(NamedTuple):
    """What SAM 2 remembers of an object in one frame."""

    places: Tensor  # (1, 64, h, w): the frame's features, fused with the mask
    pointer: Tensor  # (256,): the object as one vector


class Memory(NamedTuple):
    prompt: Trace
    recent: tuple[Trace, ...] = ()  # newest first
    age: int = 1  # steps from the prompt to the next frame

    def after(self, trace: Trace) -> "Memory":
        return Memory(self.prompt, (trace, *self.recent)[: POINTERS - 1], self.age + 1)


class Outline(NamedTuple):
    logits: Tensor  # (1, 1, size / 4, size / 4)
    presence: Tensor  # a logit, that the object is visible
    quality: Tensor  # SAM's guess at the mask's IoU
    pointer: Tensor


class Positions(NamedTuple):
    """Of a grid of h x w = N tokens, as the memory's attention is told them."""

    frame: Tensor  # (1, 1, N, 256)
    memory: Tensor  # (1, 1, N, 64)
    turns: Tensor  # (N, 128), complex: RoPE


class VideoSam:
    def __init__(self, name: str, runtime: Runtime, memories: int = 7) -> None:
        """memories: frames that each step attends to, the prompt's included. SAM 2's own is 7."""
        self.name = name
        self.dtype = runtime.dtype
        self.device = runtime.device
        self.int8 = runtime.int8
        self.memories = memories
        self.positions = cache(self.make_positions)
        self.encode_image = Replayed(lambda image: image_features(self.model, image))
        self.find_from = Replayed(self.recall_and_decode)
        self.trace = Replayed(self.remember)

    @cached_property
    def model(self) -> Any:
        """Photos never need it, nor does a run whose answers are all kept."""
        model = load_sam(self.name, "Sam2VideoModel", dtype=self.dtype).to(self.device)
        sines = model.memory_encoder.position_encoding
        sines.forward = cache(sines.forward)  # as spare_work does for the encoder's
        if self.int8:
            allow_int8(model)
        return model

    @cached_property
    def decoder(self) -> MaskDecoder:
        return MaskDecoder(self.model)

    def make_positions(self, side: int) -> Positions:
        model = self.model
        shape = torch.Size([1, 256, side, side])
        frame = model.vision_encoder.neck.position_encoding(shape, self.device, self.dtype)
        memory = model.memory_encoder.position_encoding(shape, self.device, self.dtype)
        xy = token_places(side, side, self.device)
        cos, sin = model.memory_attention.rotary_emb(frame.float(), xy)  # each angle twice
        turns = torch.complex(cos[0, :, ::2], sin[0, :, ::2])
        return Positions(as_tokens(frame), as_tokens(memory), turns)

    def encode(self, photo: np.ndarray, size: int) -> Features:
        """For any object, and either direction of time."""
        return self.encode_image(sam_input(photo, self.device, size))

    def prompt(self, features: Features, mask: Tensor) -> Trace:
        """Of a mask that is given: (1, 1, size, size) bool."""
        mask = mask.to(self.device).float()
        hint = self.model.mask_downsample(mask)  # (1, 1, size / 4, size / 4)
        pointer = self.decode(features, features[-1], hint).pointer
        return Trace(self.fuse(features, mask), pointer)

    def find(self, features: Features, memory: Memory) -> Outline:
        traces = [memory.prompt, *memory.recent]
        grid = features[-1].shape[2:]  # a remembered frame may have been of another size
        places = [F.interpolate(t.places, grid, mode="bilinear") for t in traces[: self.memories]]
        pointers = torch.stack([trace.pointer for trace in traces])  # (P, 256)
        steps_ago = torch.arange(len(traces), device=self.device)
        steps_ago[:1].fill_(memory.age)
        return self.find_from(features, torch.cat(places), pointers, steps_ago)

    def recall_and_decode(
        self, features: Features, places: Tensor, pointers: Tensor, steps_ago: Tensor
    ) -> Outline:
        return self.decode(features, self.recall(features[-1], places, pointers, steps_ago))

    def nothing(self, outline: Outline) -> Outline:
        """As if SAM 2 had said that the object is not visible."""
        gone = torch.full_like(outline.logits, GONE)
        return Outline(
            gone, -outline.presence.abs(), outline.quality, self.model.no_object_pointer[0]
        )

    def remember(self, features: Features, outline: Outline) -> Trace:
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

    def recall(self, coarse: Tensor, places: Tensor, pointers: Tensor, steps_ago: Tensor) -> Tensor:
        """The frame's features (1, 256, h, w), after they have attended to the memory.

        places: (M, 64, h, w). pointers: (P, 256). Both start with the prompt's, then the newest.
        """
        from transformers.models.sam2_video.modeling_sam2_video import get_1d_sine_pe

        model = self.model
        positions = self.positions(coarse.shape[-1])

        # Each remembered frame is a grid of tokens, whose keys are told their place and their age.
        frames = as_tokens(places)  # (M, 1, N, 64)
        ages = model.memory_temporal_positional_encoding.roll(1, dims=0)  # the prompt's was last
        frame_keys = frames + (positions.memory + ages[: len(frames)])

        # Each pointer is four more tokens.
        when = get_1d_sine_pe(steps_ago / (POINTERS - 1), pointers.shape[1])
        when = model.temporal_positional_encoding_projection_layer(when)  # (P, 64)
        quarters = pointers.view(len(pointers), 4, -1)  # (P, 4, 64)
        pointer_keys = quarters + when[:, None]

        values = in_a_row(frames, quarters)  # (1, 1, M N + 4 P, 64)
        x = as_tokens(coarse) + 0.1 * positions.frame  # (1, 1, N, 256)
        for layer in model.memory_attention.layers:
            normed = layer.layer_norm1(x)
            keys = rotate(layer.self_attn.k_proj(normed), positions.turns)
            x = x + attend(layer.self_attn, normed, keys, normed, positions.turns)

            cross = layer.cross_attn_image
            keys = rotate(cross.k_proj(frame_keys), positions.turns)
            keys = in_a_row(keys, cross.k_proj(pointer_keys))
            x = x + attend(cross, layer.layer_norm2(x), keys, values, positions.turns)

            x = x + layer.linear2(layer.activation(layer.linear1(layer.layer_norm3(x))))
        return model.memory_attention.layer_norm(x)[0].mT.view(coarse.shape)

    def decode(self, features: Features, coarse: Tensor, hint: Tensor | None = None) -> Outline:
        """The best of SAM 2's three masks. hint: a mask to go by, in place of the memory."""
        model = self.model
        no_points = model.prompt_encoder.not_a_point_embed.weight.expand(2, -1)
        logits, quality, tokens, presence = self.decoder([*features[:2], coarse], no_points, hint)
        best = 1 + quality[1:].argmax(keepdim=True)
        pointer = model.object_pointer_proj(tokens[best])
        return Outline(
            logits=torch.where(presence > 0, logits[None, best], GONE),
            presence=presence,
            quality=quality[1:].max(),
            pointer=torch.where(presence > 0, pointer, model.no_object_pointer)[0],
        )


def as_tokens(grids: Tensor) -> Tensor:
    """(M, C, h, w) -> (M, 1, h * w, C)."""
    return grids.flatten(2).mT[:, None].contiguous()


def in_a_row(*tokens: Tensor) -> Tensor:
    """Several (..., C) -> (1, 1, all their tokens, C), for the memory's one head of attention."""
    return torch.cat([x.flatten(0, -2) for x in tokens])[None, None]


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """RoPE on (..., N, 256), with each two channels as one complex number."""
    numbers = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * turns).flatten(-2).to(x.dtype)


def attend(layer: Any, x: Tensor, keys: Tensor, values: Tensor, turns: Tensor) -> Tensor:
    """Attention averages the values, so projecting them afterwards is the same, and less work."""
    queries = rotate(layer.q_proj(x), turns)
    return layer.o_proj(layer.v_proj(attention(queries, keys, values.to(keys))))
