"""AdaF²M² (arXiv 2501.15816): feature masks and a state-aware adapter around any network."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrec_ext.modules.defaults import AdaF2M2Defaults
from torchrec_ext.modules.layers.adapter import Adapter
from torchrec_ext.modules.layers.fields import FieldVectors, join_fields
from torchrec_ext.modules.layers.loss import Reduction, compute_task_loss
from torchrec_ext.modules.layers.masks import FieldMasks, expand_to_columns

# It validates shapes, which FX proxies don't have.
torch.fx.wrap("compute_task_loss")


class AdaF2M2Output(NamedTuple):
    """What the network returned in each pass.

    Attributes:
        logits: ``[n, ...]`` from the main pass. Serve these.
        masked_logits: ``[k, n, ...]`` from the masked passes, with ``k = 0`` in evaluation.
        field_weights: ``[n, fields]`` from the adapter, if it ran.
        alpha: The weight of each masked loss.
    """

    logits: Tensor
    masked_logits: Tensor
    field_weights: Tensor | None
    alpha: float

    def loss(
        self,
        labels: Tensor,
        task_weights: Tensor | Sequence[float] | None = None,
        bias: Tensor | None = None,
        reduction: Reduction = "mean",
        row_weights: Tensor | None = None,
    ) -> Tensor:
        """The main loss plus ``alpha`` times the masked ones. See `compute_task_loss`."""
        passes = torch.cat([self.logits[None], self.masked_logits])
        losses = compute_task_loss(
            torch.atleast_3d(passes), labels, task_weights, bias, reduction, row_weights
        )
        return losses[0] + self.alpha * losses[1:].sum()


class AdaF2M2(nn.Module):
    """Trains a network on randomly masked fields too, and weighs the fields by the sample's state.

    It starts from vectors that are already looked up, so ``k`` adds no lookups.

    Args:
        network: Maps ``[n, total width]``, the fields side by side, to ``[n, ...]``.
        fields: Each field's name and width, in the network's order.
        id_fields: The ID embeddings, which the adapter reads along with their norms.
        active_days: The number of columns of active days that `forward` will get.
        counts: Likewise for interaction counts.
        depends_on: For each field computed from others, their names. Fields that it connects are
            masked together, so a masked field never leaks through another.
        k: Masked passes per training step. 0 disables masking, so only the adapter runs.
        alpha: The weight of each masked loss.
        mask_rates: The range from which each sample draws its probability of masking a field.
        adapter: False disables the adapter, so only masking runs.
        adapter_hidden: The widths of the adapter's hidden layers.

    Example::

        model = AdaF2M2(top, {"user": 16, "item": 32}, id_fields=["user", "item"], counts=2)
        loss = model(bags(features), counts=counts).loss(labels)
    """

    def __init__(
        self,
        network: nn.Module,
        fields: Mapping[str, int],
        *,
        id_fields: Sequence[str] = (),
        active_days: int = 0,
        counts: int = 0,
        depends_on: Mapping[str, Collection[str]] | None = None,
        k: int = AdaF2M2Defaults.k,
        alpha: float = AdaF2M2Defaults.alpha,
        mask_rates: tuple[float, float] = AdaF2M2Defaults.mask_rates,
        adapter: bool = AdaF2M2Defaults.adapter,
        adapter_hidden: Sequence[int] = AdaF2M2Defaults.adapter_hidden,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if not fields or min(fields.values()) < 1:
            raise ValueError(f"`fields` must map names to positive widths; got {dict(fields)}.")
        if k < 0 or alpha < 0:
            raise ValueError(f"k and alpha must be non-negative; got k={k} and alpha={alpha}.")
        self.network, self.fields, self.k, self.alpha = network, dict(fields), k, alpha
        self.masks = FieldMasks(fields, depends_on or {}, mask_rates, k > 0, device)
        self.adapter = (
            Adapter(fields, id_fields, active_days, counts, adapter_hidden, device)
            if adapter
            else None
        )

    def reset_parameters(self) -> None:
        """Initializes the masks, the adapter and the network, as needed after ``to_empty``."""
        # In reverse, so that a module's own initialization overrides its children's.
        for module in reversed(list(self.modules())[1:]):
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()

    def forward(
        self,
        vectors: FieldVectors,
        *inputs: Tensor,
        active_days: Tensor | None = None,
        counts: Tensor | None = None,
        withhold: Collection[str] = (),
    ) -> AdaF2M2Output:
        """Runs the main pass and, in training, the masked ones.

        Args:
            vectors: A ``KeyedTensor`` or dictionary with the fields, or a tensor of them in order:
                ``[n, total width]`` or ``[n, fields, width]``, whichever the network reads.
            inputs: Further ``[n, ...]`` arguments of the network, never masked or weighted.
            active_days: ``[n, columns]``, such as the user's in the last 7 and 30 days.
            counts: ``[n, columns]``, such as the user's and item's impressions and likes.
            withhold: Fields to mask in every row, to evaluate the model without them.
        """
        if isinstance(withhold, torch.fx.Proxy):
            # As the root of a trace, this module gets a proxy even for an omitted argument.
            _check_omitted(inputs, withhold)
            inputs, withhold = (), ()
        v = join_fields(vectors, self.fields)
        if withhold:
            v = self.masks.mask_fields(v, withhold)

        main, w = v, None
        # The network is trained on a learned MASK only in passes that skip the adapter.
        if self.adapter is not None and not (withhold and self.k):
            w = self.adapter(v, active_days, counts)
            main = v * expand_to_columns(w, self.masks.widths)
        if self.training and self.k:
            passes = torch.cat([main[None], self.masks(v, self.k)])
            outputs = self._run_passes(_unflatten_like(passes, vectors), inputs)
        else:
            outputs = self.network(_unflatten_like(main, vectors), *inputs)[None]
        return AdaF2M2Output(outputs[0], outputs[1:], w, self.alpha)

    def _run_passes(self, passes: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Returns the network's ``[k + 1, n, ...]`` outputs, the main pass first."""
        pass_count = self.k + 1
        norms: list[Any] = [m for m in self.network.modules() if hasattr(m, "track_running_stats")]
        if not norms:
            repeated = (torch.cat([x] * pass_count) for x in inputs)
            return self.network(passes.flatten(0, 1), *repeated).unflatten(0, (pass_count, -1))

        # Each pass is normalized separately, and only the main one updates the running statistics.
        tracking_norms = [norm for norm in norms if norm.track_running_stats]
        if tracking_norms and isinstance(passes, torch.fx.Proxy):
            raise ValueError(
                "An FX graph would update BatchNorm's running statistics in the masked passes. "
                "Trace AdaF2M2 in evaluation mode, or as a leaf module."
            )
        outputs = [self.network(passes[0], *inputs)]
        try:
            for norm in tracking_norms:
                norm.track_running_stats = False
            outputs += [self.network(passes[j], *inputs) for j in range(1, pass_count)]
        finally:
            for norm in tracking_norms:
                norm.track_running_stats = True
        return torch.stack(outputs)


@torch.fx.wrap
def _unflatten_like(joined: Tensor, vectors: FieldVectors) -> Tensor:
    """Gives the last dimension of ``joined`` the row shape of ``vectors``, if that is a tensor."""
    return joined.unflatten(-1, vectors.shape[1:]) if isinstance(vectors, Tensor) else joined


@torch.fx.wrap
def _check_omitted(inputs: Sequence[Tensor], withhold: Collection[str]) -> None:
    if inputs or withhold:
        raise ValueError("To pass `inputs` or `withhold`, trace a module that calls AdaF2M2.")
