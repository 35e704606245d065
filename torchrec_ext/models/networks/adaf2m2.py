"""AdaF²M²: feature masks and a state-aware adapter around the interaction network."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, NonNegativeInt

from torchrec_ext.config.base import Section
from torchrec_ext.models.field_types import Widths
from torchrec_ext.modules.defaults import AdaF2M2Defaults

if TYPE_CHECKING:
    from torch import nn

    from torchrec_ext.batch import Schema
    from torchrec_ext.modules.layers.adaf2m2 import AdaF2M2


class AdaF2M2Config(Section):
    """See `torchrec_ext.AdaF2M2`. ``id_fields`` adds to the user's and the item's IDs."""

    k: NonNegativeInt = AdaF2M2Defaults.k
    alpha: NonNegativeFloat = AdaF2M2Defaults.alpha
    mask_rates: tuple[float, float] = AdaF2M2Defaults.mask_rates
    adapter: bool = AdaF2M2Defaults.adapter
    adapter_hidden: Widths = AdaF2M2Defaults.adapter_hidden
    id_fields: tuple[str, ...] = ()

    def build(
        self,
        network: nn.Module,
        field_dims: Mapping[str, int],
        schema: Schema,
        interests: Collection[str],
        *,
        active_days: int,
        counts: int,
    ) -> AdaF2M2:
        """Wraps ``network``, which reads ``field_dims``, among them the ``interests``."""
        from torchrec_ext.modules.layers.adaf2m2 import AdaF2M2

        names = dict.fromkeys((schema.user_id, schema.item_id, *self.id_fields))
        id_fields = [name for name in names if name and name in field_dims]
        # An interest is a function of the target, so it would leak a masked target ID.
        target_ids = [feature.name for feature in schema.items if feature.name in id_fields]
        return AdaF2M2(
            network,
            field_dims,
            id_fields=id_fields,
            active_days=active_days,
            counts=counts,
            depends_on=dict.fromkeys(interests, target_ids),
            **self.model_dump(exclude={"id_fields"}),
        )
