"""The vision encoder's attention on the native CPU kernel. On a page, torch's own takes up to 1.4 times as long."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from nemotron_h_vl.ops.linear_cpu import has_matrix_unit
from nemotron_h_vl.ops.native_library import PLAIN_TYPES, call_kernel, has_kernel, instead_of

# As in native/attention.h.
HEAD_SIZE_MULTIPLE = 8
MAX_HEAD_SIZE = 128
MIN_LENGTH = 512  # on fewer positions, laying out the operands costs what the kernel saves


def plain_self_attention(qkv: Tensor) -> Tensor:
    """(batch, length, 3, heads, size) -> (batch, length, heads, size), where every position sees every other."""
    # With a head's positions side by side in memory, torch's CPU kernel is up to a tenth faster.
    query, key, value = rearrange(qkv, "b l qkv h d -> qkv b h l d").contiguous()
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)


@instead_of(plain_self_attention)
def self_attention_on_cpu(qkv: Tensor) -> Tensor | None:
    """In float32, so torch is faster for a 16-bit type that the CPU has a matrix unit for."""
    batch, length, _, heads, size = qkv.shape
    if qkv.dtype not in PLAIN_TYPES or (qkv.itemsize == 2 and has_matrix_unit(qkv.dtype)):
        return None
    if not has_kernel("self_attention") or not batch:
        return None
    if length < MIN_LENGTH or size % HEAD_SIZE_MULTIPLE or size > MAX_HEAD_SIZE:
        return None
    attended = qkv.new_empty(batch, length, heads, size, dtype=torch.float32)
    call_kernel("self_attention", qkv.float().contiguous(), attended, batch, length, heads, size)
    return attended.to(qkv.dtype)
