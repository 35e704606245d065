"""The second half of a ranker: from field vectors to outputs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torchrec_ext.batch import Schema
from torchrec_ext.config.features import ActiveDaysFeature
from torchrec_ext.config.model import ModelConfig
from torchrec_ext.config.run import Config
from torchrec_ext.models.networks.adaf2m2 import AdaF2M2Config
from torchrec_ext.models.product import ProductResidual
from torchrec_ext.modules.layers.adaf2m2 import AdaF2M2Output

_ADAF2M2_DISABLED = AdaF2M2Config(k=0, adapter=False)


class Head(nn.Module):
    """An interaction network inside AdaF²M², which only calls the network when it is disabled.

    Args:
        field_dims: The fields to read. The adapter gets no state signal from any other.
        output_dim: The width of the result.
    """

    def __init__(
        self, config: Config, schema: Schema, field_dims: Mapping[str, int], output_dim: int
    ) -> None:
        super().__init__()
        user_features = config.data.features.user
        state = [n.name for n in schema.numbers if n.state and n.name in field_dims]
        self._active_days = [
            name for name in state if isinstance(user_features.get(name), ActiveDaysFeature)
        ]
        self._counts = [name for name in state if name not in self._active_days]
        network: nn.Module = _build_network(config.model, list(field_dims.values()), output_dim)
        if id_fields := config.model.get_product_fields(schema.user_id, schema.item_id):
            network = ProductResidual(network, field_dims, id_fields, output_dim)
        self.adaf2m2 = (config.model.adaf2m2 or _ADAF2M2_DISABLED).build(
            network,
            field_dims,
            schema,
            config.model.interests,
            active_days=len(self._active_days),
            counts=len(self._counts),
        )

    def forward(self, fields: Mapping[str, Tensor]) -> AdaF2M2Output:
        def concat_columns(names: list[str]) -> Tensor | None:
            return torch.cat([fields[name] for name in names], dim=1) if names else None

        active_days, counts = concat_columns(self._active_days), concat_columns(self._counts)
        return self.adaf2m2(fields, active_days=active_days, counts=counts)


def _build_network(model: ModelConfig, input_dims: list[int], output_dim: int) -> nn.Sequential:
    network, stages = nn.Sequential(), model.get_enabled_networks() or [model.mlp]
    for stage in stages:
        layers, width = stage.build(input_dims, output_dim, is_last=stage is stages[-1])
        network.extend(layers)
        input_dims = [width]
    return network
