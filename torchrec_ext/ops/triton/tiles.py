"""Masked access to tiles of row-major matrices, and the precision of their products."""

import torch
import triton
import triton.language as tl


def pad_width(width: int) -> int:
    """The smallest tile dimension that ``tl.dot`` accepts for ``width`` elements."""
    return max(16, 1 << (width - 1).bit_length())


def get_dot_precision(dtype: torch.dtype) -> str:
    """Float32 products take three TF32 passes, unless the process allows plain TF32."""
    is_exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if is_exact else "tf32"


@triton.jit
def load_tile(
    matrix: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """``matrix[start:end, :WIDTH]``, truncated or zero-padded to ``[ROWS, COLUMNS]``."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = (rows < tl.cast(end - start, tl.int32)) & (columns < WIDTH)
    return tl.load(matrix + start * STRIDE + (rows * STRIDE + columns), mask, 0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    """The inverse of `load_tile`."""
    rows, columns = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    mask = (rows < tl.cast(end - start, tl.int32)) & (columns < WIDTH)
    tl.store(matrix + start * STRIDE + (rows * STRIDE + columns), tile, mask)
