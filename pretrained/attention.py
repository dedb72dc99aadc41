"""softmax(Q K^T / sqrt(d)) V, by the fastest route that the device has. For all our networks."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Without AMX, PyTorch's fused CPU kernel multiplies bfloat16 at the speed of float32. Two plain
# products are then two to three times as fast, so long as their matrix stays in the cache.
FUSED_IS_SLOW = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
TILE = 2**23  # entries of the matrix that exist at once


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are (B, heads, N, d). Memory is linear in N."""
    row = k.shape[:3].numel()  # entries for one query position, over the batch and the heads
    kept = q.requires_grad and q.shape[2] * row > TILE  # the backward pass would need every tile
    if not (FUSED_IS_SLOW and v.is_cpu and v.dtype == torch.bfloat16) or kept or 64 * row > TILE:
        return F.scaled_dot_product_attention(q, k, v)
    q, k, v = (q * q.shape[-1] ** -0.5).to(v), k.to(v).contiguous(), v.contiguous()
    return torch.cat([(rows @ k.mT).softmax(-1) @ v for rows in q.split(TILE // row, 2)], dim=2)
