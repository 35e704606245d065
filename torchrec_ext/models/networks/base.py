"""The interface between an interaction network's settings and the ranker's head."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from torchrec_ext.config.base import Section

if TYPE_CHECKING:
    from torch import nn


class NetworkConfig(Section):
    """One stage of the network between the field vectors and the outputs."""

    @abstractmethod
    def build(
        self, input_dims: list[int], output_dim: int, is_last: bool
    ) -> tuple[list[nn.Module], int]:
        """Builds the stage's layers, and returns them with the width of their output.

        Args:
            input_dims: The widths of the concatenated input vectors.
            output_dim: The width of the whole network's output.
            is_last: Whether this stage must produce that output. Its last parameter named
                ``bias`` must then be the output layer's, which calibration adjusts.
        """
