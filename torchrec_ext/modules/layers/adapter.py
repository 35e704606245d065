"""AdaF²M²'s state-aware adapter."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from torchrec_ext.modules.layers.fields import get_field_indices
from torchrec_ext.modules.layers.mlp import MLP

# Added to a squared norm, so that its roots have bounded gradients at and near a zero embedding.
EPSILON = 1e-6


class Adapter(nn.Module):
    """``w = sigmoid(h([r_active, r_ID, r_norm, r_count]))``, one weight per field.

    See `AdaF2M2` for the arguments.
    """

    def __init__(
        self,
        fields: Mapping[str, int],
        id_fields: Sequence[str],
        active_days: int,
        counts: int,
        hidden: Sequence[int],
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.widths = list(fields.values())
        self.id_indices = get_field_indices(id_fields, fields, "id_fields")
        self.active_days, self.counts = active_days, counts
        signal_dim = active_days + sum(self.widths[i] + 3 for i in self.id_indices) + counts
        if not signal_dim:
            raise ValueError(
                "The adapter has no state signal. Pass `id_fields`, `active_days` or `counts`, "
                "or set adapter=False."
            )
        self.h = MLP(signal_dim, hidden, len(fields), device=device)

    def forward(self, vectors: Tensor, active_days: Tensor | None, counts: Tensor | None) -> Tensor:
        """Maps ``[n, total width]`` vectors and ``[n, columns]`` signals to ``[n, fields]``."""
        r_active = _compress_counts("active_days", active_days, self.active_days, vectors)
        r_count = _compress_counts("counts", counts, self.counts, vectors)
        fields = vectors.split(self.widths, dim=1)
        r_id, r_norm = [fields[i] for i in self.id_indices], []
        if r_id:
            square = torch.stack([v.square().sum(1) for v in r_id], dim=1)
            norm = (square + EPSILON).sqrt()
            r_norm = [norm.log1p(), norm.sqrt(), square]
        return self.h(torch.cat([r_active, *r_id, *r_norm, r_count], dim=1)).sigmoid()


@torch.fx.wrap
def _compress_counts(name: str, values: Tensor | None, columns: int, vectors: Tensor) -> Tensor:
    """Returns ``sign(x) · log(1 + |x|)``, which is also finite for standardized values."""
    if values is None:
        values = vectors.new_empty(vectors.shape[0], 0)
    if values.shape != (vectors.shape[0], columns):
        raise ValueError(
            f"The adapter was built with {name}={columns}, so `{name}` must be "
            f"[{vectors.shape[0]}, {columns}]; got {list(values.shape)}."
        )
    values = values.to(torch.promote_types(vectors.dtype, torch.float32))
    return values.abs().log1p().copysign(values).to(vectors.dtype)
