"""SAM 2 on pictures, through transformers, without its processors' torchvision."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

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
Features = list[Tensor]  # (1, C, h, w), at 1/4, 1/8 and 1/16 of the input's size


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


def spare_work(model: Any) -> None:
    """The results stay the same. Position embeddings are made once for each size and device."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.__class__ = Linear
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


def image_features(model: Any, image: Tensor) -> Features:
    fine, middle, coarse = model.vision_encoder(image).fpn_hidden_states
    return [model.mask_decoder.conv_s0(fine), model.mask_decoder.conv_s1(middle), coarse]


def token_places(rows: int, columns: int, device: torch.device) -> Tensor:
    """(rows * columns, 2): each token's column and row."""
    ys = torch.arange(rows, device=device)
    xs = torch.arange(columns, device=device)
    return torch.cartesian_prod(ys, xs).flip(1)


class Proposals(NamedTuple):
    """SAM 2's four masks. The first is for a prompt that can mean only one thing."""

    logits: Tensor  # (4, h, w), at 1/4 of the input's size
    quality: Tensor  # (4,), its guess at each one's IoU
    tokens: Tensor  # (4, 256)
    presence: Tensor  # a logit, that the object is there


class MaskDecoder:
    """SAM 2's, on features of any size. transformers' own call takes that size from the model,
    which threads share, and spends a third of its time on copies."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.positions = cache(self.make_positions)

    def make_positions(self, rows: int, columns: int) -> Tensor:
        places = token_places(rows, columns, self.model.device).view(1, rows, columns, 2)
        sides = places[0, -1, -1] + 1  # columns and rows, with no copy to the device
        centres = (places + 0.5) / sides
        positions = self.model.shared_image_embedding(centres.to(self.model.dtype))
        return positions.permute(0, 3, 1, 2)  # (1, 256, rows, columns)

    def __call__(self, features: Features, prompts: Tensor, hint: Tensor | None) -> Proposals:
        """prompts: (n, 256), the tokens of points and boxes. hint: a mask to go by."""
        encoder = self.model.prompt_encoder
        decoder = self.model.mask_decoder
        fine, middle, coarse = features
        no_hint = encoder.no_mask_embed.weight[..., None, None]
        x = coarse + (no_hint if hint is None else encoder.mask_embed(hint))

        # The tokens and the picture attend to each other.
        outputs = decoder.obj_score_token, decoder.iou_token, decoder.mask_tokens
        tokens = torch.cat([*(output.weight for output in outputs), prompts])  # (6 + n, 256)
        positions = self.positions(*coarse.shape[2:])
        tokens, x = decoder.transformer(tokens[None, None], x, positions, None)
        presence, quality, mask_tokens = tokens[0, 0, :6].split([1, 1, 4])

        # The picture is enlarged twice, and each mask's token reads it.
        x = x.view(1, *coarse.shape[2:], -1).permute(0, 3, 1, 2)  # (1, 256, h / 4, w / 4)
        x = F.gelu(decoder.upscale_layer_norm(decoder.upscale_conv1(x) + middle))
        x = F.gelu(decoder.upscale_conv2(x) + fine)[0]  # (32, h, w)
        heads = zip(decoder.output_hypernetworks_mlps, mask_tokens.split(1), strict=True)
        readers = torch.cat([head(token) for head, token in heads])  # (4, 32)
        return Proposals(
            logits=(readers @ x.flatten(1)).unflatten(1, x.shape[1:]).float(),
            quality=decoder.iou_prediction_head(quality)[0].float(),
            tokens=mask_tokens,
            presence=decoder.pred_obj_score_head(presence).squeeze().float(),
        )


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
    config.vision_config.backbone_feature_sizes = [[size // n] * 2 for n in (4, 8, 16)]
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


def sam_input(photo: np.ndarray, device: torch.device, size: int | tuple[int, int]) -> Tensor:
    """(H, W, 3) uint8 -> (1, 3, height, width). SAM 2 was trained on photos stretched square."""
    height, width = (size, size) if isinstance(size, int) else size
    if device.type == "cuda":  # which would wait longer for Pillow than it takes over the network
        image = image_tensor(photo, device)
        return normalise(F.interpolate(image, (height, width), mode="bilinear", antialias=True))
    resized = np.array(Image.fromarray(photo).resize((width, height), Image.Resampling.BILINEAR))
    return normalise(image_tensor(resized, device))


class Sam:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.model = load_sam(name, "Sam2Model", dtype=dtype).to(device)
        self.decoder = MaskDecoder(self.model)
        self.device = device

    def embed(self, photo: np.ndarray, size: int | tuple[int, int] = SIZE) -> Features:
        """The weights fit any size."""
        fine, middle, coarse = image_features(self.model, sam_input(photo, self.device, size))
        return [fine, middle, coarse + self.model.no_memory_embedding.view(1, -1, 1, 1)]

    def propose(
        self,
        embedding: Features,
        box: np.ndarray | None = None,
        points: np.ndarray | None = None,
        several: bool = True,
        labels: np.ndarray | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Candidate masks as logits (K, h, w), and SAM's guess at each one's IoU.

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
        logits, quality, _, _ = self.decoder(embedding, prompts[0, 0], None)
        if several:
            return logits[1:].cpu(), quality[1:].cpu()
        steadiest = self.model.mask_decoder._dynamic_multimask_via_stability
        logits, quality = steadiest(logits[None, None], quality[None, None])
        return logits[0, 0].cpu(), quality[0, 0].cpu()


@lru_cache(maxsize=1)  # a user's box and the sharpening share one
def load_image_sam(name: str, runtime: Runtime) -> Sam:
    sam = Sam(name, runtime.device, runtime.dtype)
    if runtime.int8:
        allow_int8(sam.model)
    return sam
