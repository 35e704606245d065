"""A ranker as it is served: unsharded, with no bias network, and with tables of fewer bits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchrec_ext.config.run import Config
from torchrec_ext.data.features import Features
from torchrec_ext.data.store import Store
from torchrec_ext.errors import UserError
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.modules.twin import TWINLayer

# Returns ``state_dict[name][start:stop]`` of the trained ranker.
type ReadRows = Callable[[str, int, int], Tensor]

TABLE_TYPES = {32: torch.float32, 16: torch.float16, 8: torch.int8}
_BLOCK_VALUES, _CATALOGUE_BATCH = 2**24, 2**16


class PackedTable(nn.Module):
    """Replaces a collection's table, and converts to float32 only the rows that are looked up.

    An 8-bit row is integers from -127 to 127 and one scale.
    """

    weight: Tensor
    scale: Tensor | None

    def __init__(self, table: nn.Embedding | nn.EmbeddingBag, bits: int) -> None:
        super().__init__()
        self.mode = getattr(table, "mode", "")
        self.register_buffer("weight", torch.empty_like(table.weight, dtype=TABLE_TYPES[bits]))
        scale = table.weight.new_empty(table.num_embeddings, 1) if bits == 8 else None
        self.register_buffer("scale", scale)

    def write(self, start: int, rows: Tensor) -> None:
        """Rounds float32 rows into the table."""
        span = slice(start, start + len(rows))
        if self.scale is not None:
            largest = rows.abs().amax(1, keepdim=True)
            self.scale[span] = (largest / 127).clamp(min=torch.finfo(torch.float32).tiny)
            rows = (rows / self.scale[span]).round()
        self.weight[span] = rows

    def forward(self, input: Tensor, offsets: Tensor | None = None, **_: Any) -> Tensor:
        rows = self.weight.index_select(0, input).float()
        if self.scale is not None:
            rows *= self.scale.index_select(0, input)
        if offsets is None:
            return rows
        positions = torch.arange(len(rows), device=rows.device)
        return F.embedding_bag(positions, rows, offsets, mode=self.mode, include_last_offset=True)


def build_empty_ranker(config: Config, features: Features, bits: int) -> Ranker:
    """Returns a ranker whose tables are still on the meta device."""
    interests = {
        name: interest.get_serving_config(bits) for name, interest in config.model.interests.items()
    }
    model = config.model.model_copy(update={"interests": interests, "search_backend": None})
    schema = replace(features.build_schema({}), bias=())
    with torch.random.fork_rng(devices=[]):
        ranker = Ranker(config.model_copy(update={"model": model}), schema, torch.device("meta"))
    for name, table in list(ranker.named_modules()):
        if isinstance(table, nn.Embedding | nn.EmbeddingBag) and table.weight.is_meta:
            ranker.set_submodule(name, PackedTable(table, bits))
    return ranker.eval().requires_grad_(False)


@torch.no_grad()
def build_ranker(config: Config, store: Store, read: ReadRows, bits: int) -> Ranker:
    """Packs trained weights a block at a time, and builds the keys from the packed tables."""
    ranker = build_empty_ranker(config, store.features, bits)
    state = ranker.state_dict()
    dense = [name for name, tensor in state.items() if not tensor.is_meta and tensor.dim()]
    zeros = {name: torch.zeros_like(tensor, device="cpu") for name, tensor in state.items()}
    load_weights(ranker, zeros | {name: read(name, 0, len(state[name])) for name in dense})
    for name, table in ranker.named_modules():
        if isinstance(table, PackedTable):
            rows, block = len(table.weight), max(_BLOCK_VALUES // table.weight.shape[1], 1)
            for start in range(0, rows, block):
                table.write(start, read(f"{name}.weight", start, min(start + block, rows)))
    if ranker.fields.sequences is not None:
        ranker.fields.sequences.refresh_keys(
            store.iterate_item_features(_CATALOGUE_BATCH), freeze=True
        )
    for name, tensor in ranker.state_dict().items():
        if tensor.dtype == torch.float16 and not torch.stack(tensor.aminmax()).isfinite().all():
            raise UserError(f"{name} has values too large for 16 bits. Export with --bits 32.")
    return ranker


def load_weights(ranker: Ranker, weights: dict[str, Tensor]) -> None:
    """Assigns the tensors without copying them. Raises ``ValueError`` if any doesn't match."""
    if mismatches := list(_describe_mismatches(ranker.state_dict(), weights)):
        raise ValueError("; ".join(mismatches))
    ranker.load_state_dict(weights, assign=True)
    # Nothing modifies a served model, and its keys were computed from these weights.
    for layer in ranker.fields.interests:
        if isinstance(layer, TWINLayer):
            layer.freeze_keys()


def _describe_mismatches(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> Iterator[str]:
    def describe(tensor: Tensor | None) -> str:
        return "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"

    for name in expected | actual:
        if (expected_type := describe(expected.get(name))) != (
            actual_type := describe(actual.get(name))
        ):
            yield f"{name} is {actual_type} in the weights and {expected_type} in the model"
