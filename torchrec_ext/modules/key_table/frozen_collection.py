"""An ``EmbeddingCollection`` that is sharded, but never trained, quantized or cast."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import Tensor, nn
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig

from torchrec_ext import _torchrec_compat as compat


def build_frozen_collection(
    name: str, row_count: int, width: int, dtype: torch.dtype, device: torch.device | None
) -> EmbeddingCollection:
    """One table of zeros, whose weight is a buffer.

    A frozen parameter would make ``apply_optimizer_in_backward`` over the whole model fail.
    """
    data_type = {torch.float32: DataType.FP32, torch.float16: DataType.FP16}.get(dtype)
    if data_type is None:
        raise ValueError(f"key_dtype must be torch.float32 or torch.float16; got {dtype}.")
    limits: Any = {"weight_init_min": 0, "weight_init_max": 0}
    config = EmbeddingConfig(row_count, width, name, data_type, **limits)
    collection = EmbeddingCollection([config], device=torch.device("meta"))
    weight = torch.zeros(row_count, width, dtype=dtype, device=device)
    collection.embeddings = _ShardableBuffers({name: _BufferTable(weight)})
    compat.set_collection_device(collection, weight.device)
    # PyTorch's way to exclude a module from quantization, which would destroy the tags.
    collection.qconfig = None
    return collection


class _BufferTable(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def reset_parameters(self) -> None:
        """Empties the table."""
        self.weight.zero_()

    def get_annotated_weight(self) -> Tensor:
        """The weight, asking its sharder for no optimizer state and for rows in its own dtype."""
        weight: Any = self.weight.detach()
        compat.disable_fused_updates(weight, output_dtype=SparseType.from_dtype(weight.dtype))
        # `torch.load` would reject a file that held these annotations.
        weight.__getstate__ = dict
        return weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # The sharder takes a weight that isn't a parameter from the state dict.
        destination[f"{prefix}weight"] = self.weight if keep_vars else self.get_annotated_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `module.to(dtype)` would make the weight disagree with its config.
        converted = fn(self.weight[:0])
        is_cast = converted.dtype != self.weight.dtype
        self.weight = self.weight.to(converted.device) if is_cast else fn(self.weight)
        return self


class _ShardableBuffers(nn.ModuleDict):
    def named_parameters(self, *_: Any, **__: Any) -> Iterator[Any]:
        # The planner calls this directly. A parent's `parameters()` never does.
        for name, table in self.named_children():
            if isinstance(table, _BufferTable):
                yield f"{name}.weight", table.get_annotated_weight()
