"""Measurements of a trained ranker's modules. Every rank must make the same calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from torchrec_ext.data.assemble import Assembler, Sequences
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.encoders import Buckets
from torchrec_ext.data.events import Events
from torchrec_ext.data.inputs import POSITION
from torchrec_ext.data.store import Store
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.modules.layers.adapter import Adapter
from torchrec_ext.modules.layers.autoint import AutoIntNetwork
from torchrec_ext.modules.layers.mmoe import MMoE
from torchrec_ext.modules.layers.target_attention import add_log_sizes
from torchrec_ext.modules.search_layers import SearchLayer
from torchrec_ext.ops.attention import compute_attention_weights

_BATCH_ROWS = 256


class RetrievedEvents(NamedTuple):
    """The ``[n]`` rows of ``events`` that a search found, their ages, and their mean weights."""

    events: Events
    rows: np.ndarray
    ages: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Probe:
    """Captures the inputs of a ranker's modules as it evaluates rows of its store."""

    ranker: Ranker
    store: Store

    def compute_field_attention(self, network: AutoIntNetwork, rows: np.ndarray) -> np.ndarray:
        """``[layers, fields, fields]``, the mean over rows and heads."""
        return self._compute_mean(network, rows, lambda x, *_: network.attention(x).mean(2))

    def compute_gate_weights(self, mmoe: MMoE, rows: np.ndarray) -> np.ndarray:
        """``[tasks, experts]``, the mean over rows."""
        return self._compute_mean(mmoe, rows, mmoe.gate_weights)

    def compute_field_weights(self, adapter: Adapter, rows: np.ndarray) -> np.ndarray:
        """``[fields]``, the mean over rows."""
        return self._compute_mean(adapter, rows, adapter.forward)

    def find_retrieved_events(self, search: SearchLayer, history: str, row: int) -> RetrievedEvents:
        """The events of ``history`` that one row attends to, by descending weight."""

        def compute_weights(target: Tensor, tokens: Any, offsets: Tensor, **options: Any) -> Tensor:
            queries = search.attention.project_token_queries(target)
            if (cluster_sizes := options["cluster_sizes"]) is not None:
                queries, tokens = add_log_sizes(queries, tokens, cluster_sizes)
            return compute_attention_weights(queries, tokens, offsets).mean(1)

        fields: Any = self.ranker.fields
        rows, outputs = np.array([row]), list[Any]()
        with fields.sequences.register_forward_hook(lambda *call: outputs.append(call[2])):
            weights = self._apply_to_inputs(search.attention, rows, compute_weights).cpu().numpy()
        (name,) = (name for name, layer in fields.get_searches().items() if layer is search)
        indices = outputs[0].selections[name].events.cpu().numpy()
        order = np.argsort(-weights, kind="stable")
        sequence = self._read_history(history, rows)
        events, event_rows = sequence.events or self.store.events, sequence.rows[indices[order]]
        request_time = 0 if sequence.has_relative_times else self.store.events.times[row]
        ages = request_time - events.times[event_rows]
        return RetrievedEvents(events, event_rows, ages, weights[order])

    def _compute_mean(
        self, module: nn.Module, rows: np.ndarray, function: Callable[..., Tensor]
    ) -> np.ndarray:
        batches = np.split(rows, range(_BATCH_ROWS, len(rows), _BATCH_ROWS))
        totals = [self._apply_to_inputs(module, batch, function).sum(0) for batch in batches]
        return torch.stack(totals).sum(0).cpu().numpy() / len(rows)

    @torch.no_grad()
    def _apply_to_inputs(
        self, module: nn.Module, rows: np.ndarray, function: Callable[..., Any]
    ) -> Any:
        """Applies ``function`` to the module's inputs, with each row as a separate request."""
        store, calls = self.store, list[Any]()
        histories = {name: self._read_history(name, rows) for name in self.ranker.fields.histories}
        requests = Sequences(rows, np.ones(len(rows), np.int64))
        batch = Assembler(store.features)(store.events, requests, histories)
        with module.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True):
            self.ranker.predict(batch.to(_get_device(self.ranker)))
        _, arguments, options = calls[0]
        return function(*arguments, **options)

    def _read_history(self, name: str, rows: np.ndarray) -> Sequences:
        return self.store.histories[name].read(self.store.get_history_ranges(name, rows))


@torch.no_grad()
def compute_position_curve(ranker: Ranker, store: Store) -> tuple[np.ndarray, np.ndarray]:
    """The display positions, and what each adds to the logit compared with the first.

    It is the bias network's mean output for a sample of training rows, all set to that position.
    Both arrays are empty unless the run has ``data.bias.position`` with several values.
    """
    buckets = cast(Buckets | None, store.features.encoders.get(POSITION))
    if ranker.display is None or buckets is None or not buckets.boundaries:
        return np.empty(0), np.empty(0)
    # Boundaries lie halfway between positions, so each bucket's midpoint is its position.
    boundaries = np.array(buckets.boundaries)
    widths = np.diff(boundaries) if len(boundaries) > 1 else np.ones(1)
    edges = np.array([boundaries[0] - widths[0], *boundaries, boundaries[-1] + widths[-1]])
    positions = (edges[:-1] + edges[1:]) / 2

    sample = Batches(store, "train", 4 * _BATCH_ROWS, shuffle_seed=0, histories=(), bias=True)
    batch, logits = next(sample.iterate()).batch.to(_get_device(ranker)), []
    for bucket in buckets.encode(positions).values:
        cast(Any, batch.bias)[POSITION].values().fill_(int(bucket))
        logits.append(ranker.display(batch).mean().item())
    return positions, np.array(logits) - logits[0]


def _get_device(ranker: Ranker) -> torch.device:
    return next(ranker.heads.parameters()).device
