"""AdaF²M²'s feature masks.

The field layout is held in Python lists. Constant buffers would be left uninitialized in a module
that is built on the meta device, and DDP would broadcast them at every step.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchrec_ext.modules.layers.fields import get_field_indices

_FLOAT32_STEPS = 2**24  # The number of equally spaced float32 values in [0, 1).


class FieldMasks(nn.Module):
    """Replaces fields with one MASK vector each.

    See `AdaF2M2` for the arguments. Unless ``learned``, every MASK is zero.
    """

    def __init__(
        self,
        fields: Mapping[str, int],
        depends_on: Mapping[str, Collection[str]],
        rates: tuple[float, float],
        learned: bool,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= rates[0] <= rates[1] <= 1:
            raise ValueError(f"mask_rates must satisfy 0 <= low <= high <= 1; got {rates}.")
        self.names, self.widths, self.rates = list(fields), list(fields.values()), rates
        dependents = get_field_indices(depends_on, fields, "depends_on")
        self.edges = [
            (source, dependent)
            for dependent, sources in zip(dependents, depends_on.values(), strict=True)
            for source in get_field_indices(sources, fields, "depends_on")
        ]
        # Connected fields share a draw. With a draw each, a dependent field that is masked with any
        # of its sources would be masked more often than `rates` says.
        undirected = self.edges + [(dependent, source) for source, dependent in self.edges]
        self.draw_indices = [min(_find_reachable([i], undirected)) for i in range(len(fields))]
        width = sum(self.widths)
        self.vector = nn.Parameter(torch.empty(width, device=device)) if learned else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Zeroes the MASK vectors."""
        if self.vector is not None:
            nn.init.zeros_(self.vector)

    def forward(self, vectors: Tensor, pass_count: int) -> Tensor:
        """Returns ``[pass_count, n, total width]`` randomly masked copies of ``vectors``."""
        uniform = _sample_uniform(vectors, pass_count, 1 + len(self.widths))
        low, high = self.rates
        p = low + (high - low) * uniform[..., :1]
        is_masked = uniform[..., 1:] < p
        if self.edges:
            draws = is_masked.unbind(-1)
            is_masked = torch.stack([draws[index] for index in self.draw_indices], dim=-1)
        return self._replace(vectors, expand_to_columns(is_masked, self.widths))

    def mask_fields(self, vectors: Tensor, names: Collection[str]) -> Tensor:
        """Masks the named fields, and those computed from them, in every row of ``vectors``."""
        masked = _find_reachable(get_field_indices(names, self.names, "withhold"), self.edges)
        flags = [index in masked for index, width in enumerate(self.widths) for _ in range(width)]
        return self._replace(vectors, torch.tensor(flags, device="cpu").to(vectors.device))

    def _replace(self, vectors: Tensor, is_masked: Tensor) -> Tensor:
        mask = 0 if self.vector is None else self.vector.to(vectors.dtype)
        return torch.where(is_masked, mask, vectors)


def expand_to_columns(values: Tensor, widths: Sequence[int]) -> Tensor:
    """Repeats each of ``[..., fields]`` values over its field's width."""
    # One operator call for each run of equal widths, however many fields there are.
    runs = [(width, len(list(run))) for width, run in groupby(widths)]
    parts = values.split([field_count for _, field_count in runs], dim=-1)
    columns = [parts[i].repeat_interleave(width, dim=-1) for i, (width, _) in enumerate(runs)]
    return torch.cat(columns, dim=-1)


def _find_reachable(starts: Iterable[int], edges: Sequence[tuple[int, int]]) -> set[int]:
    reached = set(starts)
    while frontier := {end for start, end in edges if start in reached} - reached:
        reached |= frontier
    return reached


@torch.fx.wrap
def _sample_uniform(vectors: Tensor, pass_count: int, column_count: int) -> Tensor:
    """Returns ``[pass_count, n, column_count]`` samples, distinct on equally seeded ranks."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    # An odd factor permutes the residues, so every rank's samples stay exactly uniform.
    factor = (2 * 0x9E3779B1 * rank + 1) % _FLOAT32_STEPS
    shape = pass_count, vectors.shape[0], column_count
    steps = torch.randint(_FLOAT32_STEPS, shape, device=vectors.device)
    return steps * factor % _FLOAT32_STEPS / _FLOAT32_STEPS
