"""One ranker, of which each paper's model is a preset."""

import torch
from torch import Tensor, nn

from torchrec_ext.batch import Batch, Schema
from torchrec_ext.config.run import Config
from torchrec_ext.models.fields import Fields
from torchrec_ext.models.head import Head
from torchrec_ext.models.in_batch_softmax import compute_in_batch_loss
from torchrec_ext.models.product import compute_norm_penalty
from torchrec_ext.models.tables import build_pooled_collection
from torchrec_ext.modules.layers.adaf2m2 import AdaF2M2Output
from torchrec_ext.modules.layers.fields import join_fields
from torchrec_ext.modules.layers.loss import compute_listwise_loss
from torchrec_ext.modules.layers.mmoe import BiasNetwork


class Ranker(nn.Module):
    """Lookups and interests, then a head with one logit per task, or a head for each tower.

    Args:
        config: The modules and their sizes.
        schema: The features of the batches.
        device: Where the tables are built. Dense layers are built on the CPU.
    """

    def __init__(self, config: Config, schema: Schema, device: torch.device) -> None:
        super().__init__()
        model, self.task_count = config.model, len(schema.tasks)
        self.task_weights = config.get_task_weights(model.task_weights)
        self.serving_weights = config.get_task_weights(model.serving_weights)
        self.product, self.listwise = model.product, config.train.listwise
        self.in_batch_softmax = config.train.in_batch_softmax
        self.fields = Fields(config, schema, device)
        dims = self.fields.dims
        if model.adaf2m2 and (unknown := set(model.adaf2m2.id_fields) - set(dims)):
            raise ValueError(f"adaf2m2.id_fields names {sorted(unknown)}, which are not fields.")
        if model.towers:
            sides = config.data.features.user, config.data.features.item
            towers = [{name: dims[name] for name in side} for side in sides]
            heads = [
                Head(config, schema, side, self.task_count * model.towers.dim) for side in towers
            ]
        else:
            heads = [Head(config, schema, dims, self.task_count)]
        self.heads = nn.ModuleList(heads)
        self.display = DisplayBias(config, schema, device) if schema.bias else None

    def forward(self, batch: Batch) -> Tensor:
        """The training loss, summed over the candidates."""
        if batch.labels is None:
            raise ValueError("Training needs a batch with labels.")
        bias = None if self.display is None else self.display(batch)
        fields = self.fields(batch)
        output, towers = self._run_heads(fields)
        loss = output.loss(batch.labels, self.task_weights, bias, "sum", batch.weights)
        logits = output.logits if bias is None else output.logits + bias
        if self.fields.product_fields and self.product and self.product.l2:
            factors = [fields[name] for name in self.fields.product_fields]
            loss = loss + self.product.l2 * compute_norm_penalty(factors, logits, batch.weights)
        if self.listwise and batch.groups is not None:
            losses = compute_listwise_loss(logits, batch.labels, batch.groups, batch.weights)
            for task_loss, weight in zip(losses, self.task_weights, strict=True):
                loss = loss + self.listwise.weight * weight * task_loss
        if self.in_batch_softmax and batch.in_batch is not None:
            user, item = (vectors[:, 0] for vectors in towers)
            loss = loss + self.in_batch_softmax.weight * compute_in_batch_loss(user, item, batch)
        return loss

    def predict(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """The served ``[C, tasks]`` logits, and any towers' ``[C, tasks, dim]`` vectors."""
        output, towers = self._run_heads(self.fields(batch))
        return output.logits, towers

    def get_pooled_collections(self) -> dict[str, nn.Module]:
        """Returns the pooled collections, keyed by the attribute of `Batch` that each reads."""
        collections = {"fields": self.fields.pooled, "bias": self.display and self.display.tables}
        return {name: module for name, module in collections.items() if module is not None}

    def compile_dense_modules(self) -> None:
        """Compiles the layers after the lookups in place, which keeps the state dict's keys."""
        bias_networks = [self.display.network] if self.display else []
        for module in (*self.fields.interests, *self.heads, *bias_networks):
            module.compile()

    @torch.no_grad()
    def move_offset_to_head(self, offset: float) -> None:
        """Adds ``offset`` to every served logit, and subtracts it from the bias network's."""
        assert self.display is not None and len(self.heads) == 1
        _get_output_bias(self.heads.get_submodule("0.adaf2m2.network")).add_(offset)
        _get_output_bias(self.display.network).sub_(offset)

    def _run_heads(self, fields: dict[str, Tensor]) -> tuple[AdaF2M2Output, list[Tensor]]:
        outputs = [head(fields) for head in self.heads]
        if len(outputs) == 1:
            return outputs[0], []
        (user, masked_user), (item, masked_item) = (
            [vectors.unflatten(-1, (self.task_count, -1)) for vectors in tower[:2]]
            for tower in outputs
        )
        logits = (user * item).sum(-1), (masked_user * masked_item).sum(-1)
        return AdaF2M2Output(*logits, None, outputs[0].alpha), [user, item]


class DisplayBias(nn.Module):
    """DMT's bias network, with the tables of the display features that it reads."""

    def __init__(self, config: Config, schema: Schema, device: torch.device) -> None:
        super().__init__()
        self.dims = {feature.name: feature.dim for feature in schema.bias}
        self.tables = build_pooled_collection(schema.bias, device)
        self.network = BiasNetwork(sum(self.dims.values()), config.model.bias_hidden)

    def forward(self, batch: Batch) -> Tensor:
        """``[C, 1]``, the logit that each candidate's display features contribute."""
        return self.network(join_fields(self.tables(batch.bias), self.dims))


def _get_output_bias(network: nn.Module) -> Tensor:
    return [value for name, value in network.named_parameters() if name.endswith("bias")][-1]
