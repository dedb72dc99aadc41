"""softmax(Q K^T / sqrt(d)) V, by the fastest route that the device has. For all our networks."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Without AMX, PyTorch's fused CPU kernel multiplies bfloat16 at the speed of float32. Two plain
# products are then two to three times as fast, so long as their matrix stays in the cache.
CPU = torch.cpu.get_capabilities()
FUSED_IS_SLOW = CPU.get("avx512_bf16", False) and not CPU.get("amx_tile", False)
TILE = 2**23  # entries of the matrix that exist at once


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """PyTorch's kernels, which need all three to be of one width."""
    width = v.shape[-1]
    if width < q.shape[-1]:
        return fused(q, k, F.pad(v, (0, q.shape[-1] - width)))[..., :width]
    return F.scaled_dot_product_attention(q, k, v)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are (B, heads, N, d), but v may be narrower. Memory is linear in N."""
    row = k.shape[:3].numel()  # entries for one query position, over the batch and the heads
    is_narrow = v.shape[-1] < q.shape[-1]  # which the fused kernel would pad
    tiles_are_faster = v.is_cpu and (is_narrow or (FUSED_IS_SLOW and v.dtype == torch.bfloat16))
    tiles_are_thin = 64 * row > TILE
    backward_keeps_tiles = q.requires_grad and q.shape[2] * row > TILE
    if not tiles_are_faster or tiles_are_thin or backward_keeps_tiles:
        return fused(q, k, v)

    q = (q * q.shape[-1] ** -0.5).to(v)
    k = k.to(v).contiguous()
    v = v.contiguous()
    tiles = []
    for queries in q.split(TILE // row, dim=2):  # (B, heads, n, d)
        # One expression, so that each (B, heads, n, N) matrix is freed before the next is made.
        tiles.append((queries @ k.mT).softmax(-1) @ v)
    return torch.cat(tiles, dim=2)
