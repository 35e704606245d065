"""The ``model`` section. Each model's own settings are in its file under ``models/``."""

import functools
import operator
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from torchrec_ext.config.base import Named, Section
from torchrec_ext.models.field_types import Widths
from torchrec_ext.models.interests import find_interest_configs
from torchrec_ext.models.interests.base import InterestConfig
from torchrec_ext.models.networks.adaf2m2 import AdaF2M2Config
from torchrec_ext.models.networks.autoint import AutoIntConfig
from torchrec_ext.models.networks.base import NetworkConfig
from torchrec_ext.models.networks.mlp import MLPConfig
from torchrec_ext.models.networks.mmoe import MMoEConfig
from torchrec_ext.modules.defaults import MMoEDefaults


def _expand_boolean(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


# An optional section, which `true` enables with its defaults.
type Switch[T] = Annotated[T | None, BeforeValidator(_expand_boolean)]

if TYPE_CHECKING:
    AnyInterest = InterestConfig
else:
    AnyInterest = Annotated[
        functools.reduce(operator.or_, find_interest_configs()), Field(discriminator="kind")
    ]


class TowersConfig(Section):
    """A retrieval model: the inner product of a user vector and an item vector, from MLPs."""

    dim: PositiveInt = 32
    recall_at: tuple[PositiveInt, ...] = (10, 50)


class ProductConfig(Section):
    """The product of the user's and the item's ID embeddings, with an ``l2`` penalty on both."""

    l2: NonNegativeFloat = 0.05


class ModelConfig(Section):
    """A ranker.

    Attributes:
        interests: Each turns a history into one more field vector.
        product: It applies if both IDs are features, and the model has no ``towers``.
        task_weights: The tasks' weights in the loss, by default 1.
        serving_weights: Their weights in the combined score of several tasks, by default 1.
        bias_hidden: The bias network's widths. It exists if ``data.bias`` is set.
        search_backend: The search kernel. The default follows the device.
    """

    interests: Named[AnyInterest] = {}
    mlp: MLPConfig = MLPConfig()
    autoint: Switch[AutoIntConfig] = None
    mmoe: Switch[MMoEConfig] = None
    adaf2m2: Switch[AdaF2M2Config] = None
    towers: Switch[TowersConfig] = None
    product: Switch[ProductConfig] = ProductConfig()
    task_weights: Named[NonNegativeFloat] = {}
    serving_weights: Named[NonNegativeFloat] = {}
    bias_hidden: Widths = Field(MMoEDefaults.bias_hidden, min_length=1)
    search_backend: Literal["numba", "torch", "triton"] | None = None

    def get_product_fields(self, user_id: str | None, item_id: str | None) -> tuple[str, ...]:
        """Returns the two ID features of ``product``, or nothing if it doesn't apply."""
        return (
            (user_id, item_id) if self.product and not self.towers and user_id and item_id else ()
        )

    def get_enabled_networks(self) -> list[NetworkConfig]:
        """Returns the networks that replace ``mlp``, in the order in which they are applied."""
        return [value for name, value in self if isinstance(value, NetworkConfig) and name != "mlp"]

    @model_validator(mode="after")
    def _check_towers(self) -> Self:
        if self.towers and (self.interests or self.get_enabled_networks()):
            raise ValueError(
                "towers keep users and items apart, so take no interests, autoint or mmoe"
            )
        return self
