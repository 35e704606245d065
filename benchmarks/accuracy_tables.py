"""The rows of each table of docs/results.md, and how one seed of each is measured."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb
import numpy as np
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks import cold_items, cold_start, peer_rankers, preference
from benchmarks.harness import CONFIGS, use_peers
from benchmarks.peer_rankers import score_with_lightgbm, score_with_rechub, score_with_user_rate
from torchrec_ext.config.loading import load_config
from torchrec_ext.data.inputs import get_cache_directory
from torchrec_ext.data.public import locate
from torchrec_ext.data.simulator import position_offset
from torchrec_ext.reporting.probes import compute_position_curve
from torchrec_ext.training.run import train
from torchrec_ext.training.trained_run import open_run

type Values = Sequence[float | None]

_DATASET_DIRECTORIES = {"movielens-1m": "ml-1m", "kuairand-pure": "kuairand-pure"}
_REAL_DATA = {"kuairand": "is_click", "movielens": "like"}
# For the ablation and the peer BST, which are slow on MovieLens.
_SEED_COUNTS = {"kuairand": 3, "movielens": 1}
_METRICS = "auc", "gauc", "logloss"


def to_file_name(*parts: str) -> str:
    return re.sub(r"[^\w.=]+", "-", " ".join(parts)).strip("-")


@dataclass(frozen=True)
class Workspace:
    """The directory for runs, and the one with the real data, unless that is downloaded."""

    out: Path
    data: Path | None

    def locate_data(self, config: str) -> Path:
        data = load_config(CONFIGS / f"{config}.yaml").data
        if self.data and data.dataset in _DATASET_DIRECTORIES:
            return self.data / _DATASET_DIRECTORIES[data.dataset]
        return locate(data.dataset, data.simulator, get_cache_directory(data))

    def train_config(
        self, config: str, seed: int, *overrides: str, root: Path | None = None
    ) -> Path:
        """Trains a shipped config, and returns the run's directory."""
        run = self.out / to_file_name(config, *overrides, str(seed))
        if not config.startswith("simulator"):
            overrides = (f"data.root={root or self.locate_data(config)}", *overrides)
        _train_once(CONFIGS / f"{config}.yaml", run, seed, *overrides)
        return run


class Row(NamedTuple):
    """``seed_count`` is that of the published figures. The slower rows have one seed."""

    labels: tuple[str, ...]
    measure: Callable[[Workspace, int], Values]
    seed_count: int = 1


def _train_once(config: Path, run: Path, seed: int, *overrides: str) -> None:
    if not (run / "metrics.json").exists():
        train(load_config(config, [*overrides, f"train.seed={seed}"]), run, resume=True)


def _read_metrics(run: Path, keys: Sequence[str]) -> list[Any]:
    metrics = json.loads((run / "metrics.json").read_text())
    return [reduce(lambda part, k: (part or {}).get(k), key.split("."), metrics) for key in keys]


def _measure_config(
    config: str, overrides: Sequence[str], keys: Sequence[str], workspace: Workspace, seed: int
) -> Values:
    return _read_metrics(workspace.train_config(config, seed, *overrides), keys)


def _measure_peer(
    dataset: str, score: Callable[..., np.ndarray], workspace: Workspace, seed: int
) -> Values:
    use_peers()
    log = peer_rankers.READERS[dataset](workspace.locate_data(f"{dataset}/twin"))
    scores = score(log, seed=seed)
    test = log.events.iloc[log.get_rows(2)].assign(score=scores)
    gauc = peer_rankers.compute_gauc(test)
    return roc_auc_score(test.label, test.score), gauc, log_loss(test.label, test.score)


def _measure_preference(
    structure: str, sizes: tuple[int, int, int], workspace: Workspace, seed: int
) -> Values:
    directory = workspace.out / to_file_name("preference", structure, *map(str, (*sizes, seed)))
    config = preference.write_log_and_config(directory, structure, *sizes, seed)
    _train_once(config, directory / "run", seed)
    keys = [f"test.click.{name}" for name in ("auc", "gauc", "rows")]
    auc, gauc, row_count = _read_metrics(directory / "run", keys)
    return auc, gauc, *preference.compute_reference_aucs(directory, structure, row_count)


def _measure_cold_start(
    dataset: str, overrides: Sequence[str], workspace: Workspace, seed: int
) -> Values:
    config = f"{dataset}/ids"
    root = workspace.out / to_file_name("cold", dataset, *overrides, str(seed))
    cold_start.write_held_out_data(dataset, workspace.locate_data(config), root)
    run = workspace.train_config(config, seed, *overrides, root=root)
    task = _REAL_DATA[dataset]
    overall = _read_metrics(run, [f"test.{task}.auc", f"test.{task}.gauc"])
    return *overall, *cold_start.compute_held_out_aucs(run / "predictions.parquet", task)


def _measure_vectors(overrides: Sequence[str], workspace: Workspace, seed: int) -> Values:
    with TemporaryDirectory() as directory:
        cold_items.write_log(Path(directory), seed=seed)
        aucs = cold_items.train_on_log(Path(directory), "run", [*overrides, f"train.seed={seed}"])
    return aucs["cold"], aucs["warm"]


def _measure_bias(has_bias: bool, workspace: Workspace, seed: int) -> Values:
    run = workspace.train_config("simulator/dmt", seed, *([] if has_bias else ["data.bias=null"]))
    events = workspace.locate_data("simulator/dmt") / "events.parquet"
    query = """
        WITH scored AS (
            SELECT request_id, true_preference, score_click
            FROM read_parquet($1) JOIN read_parquet($2) USING (user_id, item_id, timestamp))
        SELECT avg((1 + sign(a.score_click - b.score_click)) / 2)
        FROM scored a JOIN scored b USING (request_id) WHERE a.true_preference > b.true_preference
    """
    [(accuracy,)] = duckdb.execute(
        query, [str(run / "predictions.parquet"), str(events)]
    ).fetchall()
    if not has_bias:
        return accuracy, None
    with open_run(run, []) as (ranker, _, store, _):
        positions, logits = compute_position_curve(ranker, store)
    return accuracy, np.corrcoef(logits, position_offset(positions))[0, 1]


def _build_config_row(config: str, keys: Sequence[str], seed_count: int = 1) -> Row:
    return Row((f"`{config}.yaml`",), partial(_measure_config, config, (), keys), seed_count)


def _build_peer_row(
    label: str, dataset: str, score: Callable[..., np.ndarray], seed_count: int = 1, **options: Any
) -> Row:
    return Row((label,), partial(_measure_peer, dataset, partial(score, **options)), seed_count)


def _list_real_rows(dataset: str, *extra_models: str) -> list[Row]:
    keys = [f"test.{_REAL_DATA[dataset]}.{name}" for name in _METRICS]
    models, seed_count = ("twin", "bst", "dmt", "best", *extra_models), _SEED_COUNTS[dataset]
    return [
        *(_build_config_row(f"{dataset}/{model}", keys, seed_count=3) for model in models),
        _build_peer_row("LightGBM", dataset, score_with_lightgbm, seed_count=3),
        _build_peer_row("torch-rechub DIN", dataset, score_with_rechub, name="DIN"),
        _build_peer_row("torch-rechub BST", dataset, score_with_rechub, seed_count, name="BST"),
    ]


_GAUC_ROWS = [
    _build_peer_row(
        "The user's running click rate", "kuairand", score_with_user_rate, shuffle=False
    ),
    _build_peer_row(
        "The same, with each user's test labels shuffled",
        "kuairand",
        score_with_user_rate,
        seed_count=3,
        shuffle=True,
    ),
    _build_peer_row(
        "torch-rechub BST without labels in its history",
        "kuairand",
        score_with_rechub,
        name="BST",
        has_labels=False,
    ),
]
_PREFERENCE_LOGS = [
    ("4 groups", (4_000, 40, 200)),
    ("4 groups", (40_000, 400, 1_000)),
    ("4 groups", (200_000, 2_000, 5_000)),
    ("8 groups", (40_000, 400, 1_000)),
    ("rare clicks", (40_000, 100, 200)),
    ("latent factors", (40_000, 400, 1_000)),
]
_ABLATIONS = {
    "MLP": [],
    "MLP, masks": ["model.adaf2m2.adapter=false"],
    "MLP, adapter": ["model.adaf2m2.k=0"],
    "MLP, both": ["model.adaf2m2=true"],
    "MLP and product": ["model.product=true"],
    "MLP and product, both": ["model.product=true", "model.adaf2m2=true"],
}
_SEQUENCES, _TASKS = ("clicks", "likes", "shares"), ("click", "like", "share")

TABLES: dict[str, tuple[list[str], list[Row]]] = {
    "kuairand": (["Ranker", "AUC", "GAUC", "Log loss"], _list_real_rows("kuairand", "balanced")),
    "movielens": (["Ranker", "AUC", "GAUC", "Log loss"], _list_real_rows("movielens")),
    "gauc": (["Score", "AUC", "GAUC", "Log loss"], _GAUC_ROWS),
    "preference": (
        ["Structure", "Rows / users / items", "AUC", "GAUC", "SVD's AUC", "True rule's AUC"],
        [
            Row(
                (structure, " / ".join(f"{size:,}" for size in sizes)),
                partial(_measure_preference, structure, sizes),
                seed_count=3 if structure == "4 groups" else 1,
            )
            for structure, sizes in _PREFERENCE_LOGS
        ],
    ),
    "ablation": (
        ["Data", "Ranker", "AUC", "GAUC", "Held-out users' AUC", "Held-out items' AUC"],
        [
            Row((dataset, label), partial(_measure_cold_start, dataset, overrides), seed_count)
            for dataset, seed_count in _SEED_COUNTS.items()
            for label, overrides in _ABLATIONS.items()
        ],
    ),
    "vectors": (
        ["Pretrained vectors", "Cold items' AUC", "Other items' AUC"],
        [
            Row(("with",), partial(_measure_vectors, [])),
            Row(("without",), partial(_measure_vectors, ["data.features.item.vector=null"])),
        ],
    ),
    "autoint": (
        ["Config", "AUC", "Log loss"],
        [
            _build_config_row(f"movielens-paper/{model}", ["test.like.auc", "test.like.logloss"])
            for model in ("autoint", "autoint_plus")
        ],
    ),
    "search": (
        ["Config", "AUC", "GAUC", "Hit rate"],
        [
            _build_config_row(
                f"simulator/{model}",
                ["test.click.auc", "test.click.gauc", f"hit_rate.{model.split('_')[0]}"],
            )
            for model in ("short_term", "sim_hard", "sim_soft", "twin")
        ],
    ),
    "behaviours": (
        ["Sequences", *(f"{task} AUC" for task in _TASKS)],
        [
            Row(
                (", ".join(_SEQUENCES[:count]) or "none",),
                partial(
                    _measure_config,
                    "simulator/dmt",
                    [f"model.interests.{name}=null" for name in _SEQUENCES[count:]],
                    [f"test.{task}.auc" for task in _TASKS],
                ),
            )
            for count in range(len(_SEQUENCES) + 1)
        ],
    ),
    "bias": (
        ["Bias network", "Pairs in true order", "Correlation with the simulated curve"],
        [Row((label,), partial(_measure_bias, label == "with")) for label in ("without", "with")],
    ),
}
