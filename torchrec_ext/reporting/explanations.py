"""The report's sections on what a model has learned, as the papers plot it."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from torchrec_ext.config.run import Config
from torchrec_ext.data.store import Store
from torchrec_ext.models.head import Head
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.modules.layers.adapter import Adapter
from torchrec_ext.modules.layers.autoint import AutoIntNetwork
from torchrec_ext.modules.layers.mmoe import MMoE
from torchrec_ext.reporting.charts import render_chart
from torchrec_ext.reporting.page import ReportTable, Section, ShadedValue
from torchrec_ext.reporting.probes import Probe, compute_position_curve
from torchrec_ext.reporting.retrieved_events import build_retrieval_sections

# Cold and warm users are selected from a pool of test rows, and means use a smaller sample.
_POOL_SIZE, _SAMPLE_SIZE = 2**17, 1024


def build_explanations(
    ranker: Ranker, config: Config, store: Store, row: int | None = None
) -> list[Section]:
    """Builds a section for each kind of module. Every rank must call it.

    Args:
        row: The index of the test row whose retrieved events to show.
    """
    probe, test_rows = Probe(ranker, store), store.get_split("test")[0]
    pool_size = min(_POOL_SIZE, len(test_rows))
    pool = np.random.default_rng(0).choice(test_rows, pool_size, replace=False)
    sample = pool[:_SAMPLE_SIZE]
    return [
        *build_retrieval_sections(probe, config, sample if row is None else test_rows[[row]]),
        _build_field_attention_section(probe, sample),
        _build_gate_section(probe, sample),
        _build_position_section(probe),
        _build_field_weight_section(probe, pool),
    ]


def _find_modules[ModuleType: nn.Module](
    probe: Probe, module_type: type[ModuleType]
) -> Iterator[tuple[list[str], ModuleType]]:
    """Yields each module of ``module_type``, with the names of the fields that it reads."""
    for head in (head for head in probe.ranker.heads if isinstance(head, Head)):
        modules = (module for module in head.modules() if isinstance(module, module_type))
        yield from ((list(head.adaf2m2.fields), module) for module in modules)


def _build_shaded_rows(
    names: Sequence[str], values: np.ndarray, maximum: float = 1
) -> list[list[str | ShadedValue]]:
    """Builds a table row for each name, in which a value of ``maximum`` has intensity 1."""
    return [
        [name, *(ShadedValue(value, value / maximum) for value in row)]
        for name, row in zip(names, values.tolist(), strict=True)
    ]


def _build_field_attention_section(probe: Probe, rows: np.ndarray) -> Section:
    maps = [
        ReportTable(
            f"Layer {layer}, up to {weights.max():.2f}",
            ["", *fields],
            _build_shaded_rows(fields, weights, weights.max()),
            heat_map=True,
        )
        for fields, network in _find_modules(probe, AutoIntNetwork)
        for layer, weights in enumerate(probe.compute_field_attention(network, rows), 1)
    ]
    return Section(
        "AutoInt's field attention",
        "How much the field of each row attends to that of each column, averaged over the heads "
        f"and {len(rows):,} test rows. Darker is larger. Hover over a square for its weight.",
        maps,
    )


def _build_gate_section(probe: Probe, rows: np.ndarray) -> Section:
    tables = [
        ReportTable(
            "Gate weights",
            ["task", *(f"expert {index + 1}" for index in range(mmoe.num_experts))],
            _build_shaded_rows(probe.store.schema.tasks, probe.compute_gate_weights(mmoe, rows)),
        )
        for _, mmoe in _find_modules(probe, MMoE)
    ]
    text = f"The weight that each task gives each expert, averaged over {len(rows):,} test rows."
    return Section("MMoE's gates", text, tables)


def _build_position_section(probe: Probe) -> Section:
    positions, logits = compute_position_curve(probe.ranker, probe.store)
    charts = [
        render_chart(
            "Position bias", "position", "logit", lambda axes: axes.plot(positions, logits, "o-")
        )
    ]
    return Section(
        "DMT's position curve",
        "What the bias network adds to the logit at each display position, compared with the "
        "first. Training uses it, and served scores exclude it.",
        charts if len(positions) else [],
    )


def _build_field_weight_section(probe: Probe, pool: np.ndarray) -> Section:
    event_counts = probe.store.count_earlier_events(pool)[0]
    order = event_counts.argsort(kind="stable")
    size = int(np.clip(len(pool) // 10, 1, _SAMPLE_SIZE))
    groups = {"cold": order[:size], "warm": order[-size:]}
    header = [
        f"{name}: {event_counts[group].min():,} to {event_counts[group].max():,} events"
        for name, group in groups.items()
    ]
    rows = (
        f"the {size:,} sampled test rows whose users had the fewest earlier events, and in those "
        "with the most"
    )
    if probe.store.config.user is None:
        groups, header = {"all": np.arange(len(pool))[:_SAMPLE_SIZE]}, ["weight"]
        rows = f"{len(groups['all']):,} sampled test rows"
    tables = []
    for fields, adapter in _find_modules(probe, Adapter):
        weights = np.stack(
            [probe.compute_field_weights(adapter, pool[g]) for g in groups.values()], axis=1
        )
        tables.append(
            ReportTable("Mean weights", ["field", *header], _build_shaded_rows(fields, weights))
        )
    text = f"The adapter's weight for each field, in {rows}."
    return Section("AdaF²M²'s field weights", text, tables)
