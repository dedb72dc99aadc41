"""SAM 2 on pictures, through transformers, without its processors' torchvision."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from common.errors import UserError
from common.files import read_json
from common.pixels import image_tensor
from common.runtime import Runtime
from pretrained.attention import attention
from pretrained.dino import normalise
from pretrained.linear import Linear, allow_int8
from pretrained.weights import locate, read_safetensors

SIZE = 512  # SAM 2 was trained at 1024, and tracks nearly as well at a fifth of the cost


def sam_attention(
    _: object, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
) -> Any:
    """Our attention in transformers' form. SAM 2 masks nothing, and scales as usual."""
    return attention(query, key, value).transpose(1, 2).contiguous(), None


def pooled(x: Tensor, stride: Any) -> Tensor:
    """(B, h, w, D), between two stages of the encoder."""
    return F.max_pool2d(x.permute(0, 3, 1, 2), stride).permute(0, 2, 3, 1) if stride else x


def hiera_block(block: Any, x: Tensor, **_: Any) -> Tensor:
    """A block of SAM 2's encoder, on (1, H, W, D). transformers' also projects the windows'
    padding, and makes a second attention matrix that it never reads."""
    layer = block.attn
    normed = block.layer_norm1(x)
    if block.dim != block.dim_out:
        x = pooled(block.proj(normed), block.query_stride)

    qkv = layer.qkv(normed)[0]  # (H, W, 3 D)
    height, width = qkv.shape[:2]
    h, w = (block.window_size,) * 2 if block.window_size else (height, width)
    rows = math.ceil(height / h)
    columns = math.ceil(width / w)
    if (rows * h, columns * w) != (height, width):  # zeros would be projected to the bias
        padded = layer.qkv.bias.to(qkv).repeat(rows * h, columns * w, 1)
        padded[:height, :width] = qkv
        qkv = padded

    qkv = qkv.view(rows, h, columns, w, 3, layer.num_attention_heads, -1)
    q, k, v = qkv.permute(4, 0, 2, 5, 1, 3, 6).flatten(1, 3)  # (windows * heads, h, w, d) each
    q = pooled(q, block.query_stride)
    attended = attention(*(part.flatten(1, 2)[None] for part in (q, k, v)))
    attended = attended.view(rows, columns, -1, *q.shape[1:])  # (rows, columns, heads, h, w, d)
    attended = attended.permute(0, 3, 1, 4, 2, 5).reshape(1, rows * q.shape[1], -1, x.shape[3])

    x = x + layer.proj(attended[:, : x.shape[1], : x.shape[2]])
    return x + block.mlp(block.layer_norm2(x))


def channels_last(_: nn.Module, args: Any, inputs: dict[str, Any]) -> None:
    """The decoder reads these two maps as rows of tokens, and would copy them at every layer."""
    for name in ("image_embeddings", "image_positional_embeddings"):
        inputs[name] = inputs[name].contiguous(memory_format=torch.channels_last)


def spare_work(model: Any) -> None:
    """The results stay the same. Position embeddings are made once for each size and device."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.__class__ = Linear
    model.mask_decoder.transformer.register_forward_pre_hook(channels_last, with_kwargs=True)
    hiera = model.vision_encoder.backbone
    for block in hiera.blocks:
        block.forward = partial(hiera_block, block)
    hiera.patch_embed.to(memory_format=torch.channels_last)  # as the blocks read its output
    sines = model.vision_encoder.neck.position_encoding
    sines.forward = cache(sines.forward)  # never dropped, since a CUDA graph may be reading it
    interpolated = hiera._get_pos_embed

    @cache
    def positions(grid: tuple[int, int], _: torch.device) -> Tensor:
        return interpolated(grid).contiguous()

    hiera._get_pos_embed = lambda grid: positions(grid, hiera.pos_embed.device)


def token_places(side: int, device: torch.device) -> Tensor:
    """(side * side, 2): each token's column and row."""
    steps = torch.arange(side, device=device)
    return torch.cartesian_prod(steps, steps).flip(1)


class MaskDecoder:
    """SAM 2's, on features of any size. transformers' own call takes that size from the model,
    which threads share."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.positions = cache(self.make_positions)

    def make_positions(self, side: int) -> Tensor:
        centres = (token_places(side, self.model.device).to(self.model.dtype) + 0.5) / side
        positions = self.model.shared_image_embedding(centres.view(1, side, side, 2))
        return positions.permute(0, 3, 1, 2)  # (1, 256, side, side)

    def __call__(
        self, features: list[Tensor], prompts: Tensor, hint: Tensor | None, several: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """prompts: the tokens of points and boxes. hint: a mask to go by.

        Returns the masks' logits, guessed IoUs and tokens, and a logit that the object is there.
        """
        *fine, coarse = features
        encoder = self.model.prompt_encoder
        no_hint = encoder.no_mask_embed.weight[..., None, None]
        dense = no_hint if hint is None else encoder.mask_embed(hint)
        positions = self.positions(coarse.shape[-1])
        return self.model.mask_decoder(coarse, positions, prompts, dense, several, fine)


def feature_sizes(size: int) -> list[list[int]]:
    return [[size // n] * 2 for n in (4, 8, 16)]


@contextmanager
def quietly(logging: Any) -> Iterator[None]:
    """Without transformers' warnings and progress bars, whose settings are then as they were."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda make, args, kw: make(*args, **kw | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def load_sam(name: str, kind: str, size: int = SIZE, dtype: torch.dtype = torch.float32) -> Any:
    """kind: Sam2Model or Sam2VideoModel. Both load from the same files.

    size: the encoder's windows fit multiples of 224 exactly, and pad any other.
    dtype: of the weights. Give autocast's own, and nothing is cast at each call.
    """
    if size % 32:
        raise UserError(f"SAM 2 cannot work at {size} pixels; give --size a multiple of 32")
    folder = locate(name)
    settings = read_json(folder / "config.json")
    if settings.get("model_type") not in ("sam2", "sam2_video"):
        raise UserError(f"{name} is of another architecture; give --sam a SAM 2 model")
    read_safetensors(folder / "model.safetensors")  # names a missing or short file in one line
    import transformers  # takes seconds

    network = getattr(transformers, kind)
    with quietly(transformers.logging):
        config = network.config_class.from_pretrained(folder)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.vision_config.backbone_config.image_size = [size, size]
    config.vision_config.backbone_feature_sizes = feature_sizes(size)
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    transformers.AttentionInterface.register("crossview", sam_attention)
    # Building the network draws weights, which are then replaced.
    with quietly(transformers.logging), torch.random.fork_rng(devices=[]):
        model, report = network.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            attn_implementation="crossview",
        )
    if report["missing_keys"]:
        raise UserError(
            f"{name} is of another architecture: {min(report['missing_keys'])} is missing"
        )
    spare_work(model)
    return model.eval().requires_grad_(False)


def sam_input(photo: np.ndarray, device: torch.device, size: int = SIZE) -> Tensor:
    """(H, W, 3) uint8 -> (1, 3, size, size). SAM 2 stretches its input to a square."""
    if device.type == "cuda":  # which would wait longer for Pillow than it takes over the network
        image = image_tensor(photo, device)
        return normalise(F.interpolate(image, size, mode="bilinear", antialias=True))
    square = np.array(Image.fromarray(photo).resize((size, size), Image.Resampling.BILINEAR))
    return normalise(image_tensor(square, device))


class Sam:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.model = load_sam(name, "Sam2Model", dtype=dtype).to(device)
        self.decoder = MaskDecoder(self.model)
        self.device = device

    def embed(self, photo: np.ndarray, size: int = SIZE) -> list[Tensor]:
        """Three feature maps (1, C, h, w). The weights fit any size."""
        image = sam_input(photo, self.device, size)
        levels = self.model.get_image_features(image, return_dict=True).fpn_hidden_states
        levels[-1] = levels[-1] + self.model.no_memory_embedding  # each is (h * w, 1, C)
        grids = zip(levels, feature_sizes(size), strict=True)
        return [level.permute(1, 2, 0).unflatten(2, grid) for level, grid in grids]

    def propose(
        self,
        embedding: list[Tensor],
        box: np.ndarray | None = None,
        points: np.ndarray | None = None,
        several: bool = True,
        labels: np.ndarray | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Candidate masks as logits (K, size / 4, size / 4), and SAM's guess at each one's IoU.

        box: (2, 2), its corners. points: (n, 2). Both are shares of the picture's sides.
        labels: (n,), 1 for a point on the object, the default, and 0 for one off it.
        """
        corners = places = kinds = None
        if box is not None:
            corners = torch.tensor(box * SIZE).float().view(1, 1, 4).to(self.device)
        if points is not None:
            places = torch.tensor(points * SIZE).float().view(1, 1, -1, 2).to(self.device)
            labels = np.ones(len(points)) if labels is None else labels
            kinds = torch.tensor(labels).int().view(1, 1, -1).to(self.device)
        prompts, _ = self.model.prompt_encoder(places, kinds, corners, None)
        logits, quality, _, _ = self.decoder(embedding, prompts, None, several)
        return logits[0, 0].float().cpu(), quality[0, 0].float().cpu()


@lru_cache(maxsize=1)  # a user's box and the sharpening share one
def load_image_sam(name: str, runtime: Runtime) -> Sam:
    sam = Sam(name, runtime.device, runtime.dtype)
    if runtime.int8:
        allow_int8(sam.model)
    return sam
