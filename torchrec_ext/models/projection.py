"""A linear map of each field to a common width."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class FieldProjection(nn.Module):
    """Projects fields of other widths to ``dim``. For a number, that is AutoInt's ``x · v``."""

    def __init__(self, widths: Sequence[int], dim: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.projections = nn.ModuleList(
            nn.Identity() if width == dim else nn.Linear(width, dim, bias=False) for width in widths
        )

    def forward(self, x: Tensor) -> Tensor:
        fields = zip(self.projections, x.split(self.widths, dim=1), strict=True)
        return torch.cat([project(field) for project, field in fields], dim=1)
