"""Outputs and gradients of the operations that have Triton kernels, on seeded inputs.

Every dtype gets the same values, which are rounded so that bfloat16 holds them exactly.
"""

import torch

from torchrec_ext.ops.attention import attend
from torchrec_ext.ops.interaction import interact
from torchrec_ext.ops.jagged import to_offsets
from torchrec_ext.ops.self_attention import self_attend
from torchrec_ext.ops.tokens import Tokens

PADDING = 37


def draw_values(device, dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).bfloat16().to(device, dtype).requires_grad_()


def make_offsets(device, lengths):
    return to_offsets(torch.tensor(lengths, dtype=torch.int64, device=device))


def differentiate(output, *inputs):
    inputs = [tensor for tensor in inputs if tensor is not None]
    grad = draw_values(output.device, output.dtype, *output.shape)
    results = output, *torch.autograd.grad(output, inputs, grad)
    return [result.detach().cpu().double() for result in results]


def compute_target_attention(device, dtype, lengths, candidates, heads, width, has_own):
    """``candidates`` is each sequence's candidate count, or None for one each."""
    torch.manual_seed(0)
    count = len(lengths) if candidates is None else sum(candidates)
    queries = draw_values(device, dtype, count, heads, width, scale=2 * width**-0.5)
    tokens = draw_values(device, dtype, sum(lengths) + PADDING, width)
    own = draw_values(device, dtype, count, width) if has_own else None
    shared = None if candidates is None else make_offsets(device, candidates)
    output = attend(queries, Tokens.from_dense(tokens), make_offsets(device, lengths), shared, own)
    return differentiate(output, queries, tokens, own)


def compute_self_attention(device, dtype, lengths, heads, head_dim, nan_count=0):
    torch.manual_seed(0)
    qkv = draw_values(device, dtype, sum(lengths) + PADDING, 3, heads, head_dim)
    qkv.detach()[:nan_count] = torch.nan
    return differentiate(self_attend(qkv, make_offsets(device, lengths)), qkv)


def compute_interaction(device, dtype, samples, fields, dim, heads, head_dim, is_official):
    """The official variant has a bias, a scale and dropout."""
    torch.manual_seed(0)
    x = draw_values(device, dtype, samples, fields, dim)
    weight = draw_values(device, dtype, 4 * heads * head_dim, dim, scale=0.5 * dim**-0.5)
    bias, scale, dropout_mask = None, 1.0, None
    if is_official:
        bias, scale = draw_values(device, dtype, len(weight), scale=0.2), head_dim**-0.5
        dropout_mask = (2 * torch.randint(2, (samples, heads, fields, fields))).to(x).mT
    return differentiate(interact(x, weight, bias, heads, scale, dropout_mask), x, weight, bias)
