"""Other libraries' rankers on the raw files, under the splits of our configs.

torch-rechub's DIN and BST read the last 20 events with their labels, and LightGBM reads running
counts and means. As in our runs, a row's inputs come from strictly earlier events, and the
validation AUC selects the epoch or the number of trees.
"""

from __future__ import annotations

import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

if TYPE_CHECKING:
    import pandas as pd

HISTORY_LENGTH, EMBEDDING_DIM, BATCH_SIZE, EPOCH_COUNT, DROPOUT = 20, 16, 1024, 3, 0.1
_SMOOTHING = 10


@dataclass(frozen=True)
class Log:
    """Events sorted by user and time.

    Attributes:
        events: Has ``user``, ``item``, ``time``, ``label``, and ``split``, which is 0 for training,
            1 for validation and 2 for the test.
        request_fields: The categorical columns of the user and the context.
        item_fields: Those of the item.
        rate_groups: The groupings of LightGBM's running counts and means.
    """

    events: pd.DataFrame
    request_fields: list[str]
    item_fields: list[str]
    rate_groups: list[list[str]]

    def get_rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.events.split == split)


def read_movielens(root: Path) -> Log:
    import pandas as pd

    def read_table(name: str, *columns: str) -> pd.DataFrame:
        lines = (root / f"{name}.dat").read_text("latin-1").replace("::", "\t").encode()
        return pd.read_csv(io.BytesIO(lines), sep="\t", names=columns, quoting=3)

    user_fields = ["user", "gender", "age", "occupation"]
    events = read_table("ratings", "user", "item", "rating", "time")
    events = events.merge(read_table("users", *user_fields, "zip"))
    events = events.merge(read_table("movies", "item", "title", "genres"))
    events = events.sort_values(["user", "time"], ignore_index=True)
    times = events.groupby("user").time
    fractions = (times.rank("min") - 1) / times.transform("size")
    events = events.assign(label=events.rating >= 4, split=np.digitize(fractions, [0.8, 0.9]))
    return Log(events, user_fields, ["item", "genres"], [["user"], ["item"], ["user", "genres"]])


def read_kuairand(root: Path) -> Log:
    import pandas as pd

    events, users, items = (
        pd.concat(map(pd.read_csv, sorted(root.glob(f"{prefix}_*.csv"))))
        for prefix in ("log_standard", "user_features", "video_features_basic")
    )
    user_fields = ["user_active_degree", "follow_user_num_range", "register_days_range"]
    events = events.merge(users[["user_id", *user_fields]], how="left")
    events = events.merge(items[["video_id", "author_id", "tag"]], how="left")
    names = {"user_id": "user", "video_id": "item", "time_ms": "time", "is_click": "label"}
    events = events.rename(columns=names).sort_values(["user", "time"], ignore_index=True)
    events["split"] = np.digitize(events.date, [20220503, 20220506])
    rate_groups = [["user"], ["item"], ["author_id"], ["user", "tab"], ["user", "tag"]]
    return Log(events, ["user", *user_fields, "tab"], ["item", "author_id", "tag"], rate_groups)


READERS = {"movielens": read_movielens, "kuairand": read_kuairand}


def compute_gauc(events: pd.DataFrame) -> float:
    """Returns each user's AUC of ``score``, weighted by their rows, without one-class users."""
    ranks = events.groupby("user").score.rank()
    sums = events.assign(ranks=ranks * events.label, rows=1).groupby("user")
    positives, rank_sums, row_counts = sums[["label", "ranks", "rows"]].sum().to_numpy().T
    wins, pairs = rank_sums - positives * (positives + 1) / 2, positives * (row_counts - positives)
    return np.average(wins[pairs > 0] / pairs[pairs > 0], weights=row_counts[pairs > 0])


def count_earlier_events(log: Log, group: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's number of strictly earlier events in its group, and of positive ones."""
    events = log.events.assign(key=log.events.groupby(group, dropna=False).ngroup())
    by_time = events.groupby(["key", "time"]).label
    totals = by_time.agg(["size", "sum"])
    return tuple((totals.groupby("key").cumsum() - totals).to_numpy()[by_time.ngroup()].T)


def compute_running_rates(log: Log, group: list[str]) -> np.ndarray:
    """Returns the smoothed mean label of each row's strictly earlier events in its group."""
    counts, positives = count_earlier_events(log, group)
    prior = _SMOOTHING * log.events.label[log.get_rows(0)].mean()
    return (positives + prior) / (counts + _SMOOTHING)


def score_with_user_rate(log: Log, seed: int, shuffle: bool) -> np.ndarray:
    """Returns the test rows' running user rates. ``shuffle`` first permutes each user's labels."""
    rows = log.get_rows(2)
    if shuffle:
        test = log.events.iloc[rows]
        order = np.lexsort((np.random.default_rng(seed).random(len(rows)), test.user))
        log.events.loc[rows, "label"] = test.label.to_numpy()[order]
    return compute_running_rates(log, ["user"])[rows]


def score_with_lightgbm(log: Log, seed: int) -> np.ndarray:
    """Returns the test rows' scores."""
    import lightgbm

    fields = [name for name in log.request_fields + log.item_fields if name not in ("user", "item")]
    columns = [log.events[name].factorize()[0] for name in fields]
    for group in log.rate_groups:
        columns += [count_earlier_events(log, group)[0], compute_running_rates(log, group)]
    features, labels = np.column_stack(columns), log.events.label.to_numpy()
    train, validation = (
        lightgbm.Dataset(features[rows], labels[rows]) for rows in map(log.get_rows, (0, 1))
    )
    options = {"objective": "binary", "metric": "auc", "learning_rate": 0.05, "verbose": -1}
    options |= {"bagging_fraction": 0.8, "bagging_freq": 1, "seed": seed, "num_threads": 1}
    stopping = lightgbm.early_stopping(30, verbose=False)
    model = lightgbm.train(options, train, 500, [validation], callbacks=[stopping])
    return model.predict(features[log.get_rows(2)])


def score_with_rechub(log: Log, name: str, seed: int, has_labels: bool = True) -> np.ndarray:
    """Returns the test rows' scores from "DIN" or "BST". ``has_labels`` is about its history."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    inputs = _build_rechub_inputs(log, has_labels)
    inputs = {key: torch.as_tensor(ids, device=device) for key, ids in inputs.items()}
    labels = torch.tensor(log.events.label.to_numpy(), dtype=torch.float32, device=device)
    train, validation, test = (torch.tensor(log.get_rows(s), device=device) for s in range(3))
    torch.manual_seed(seed)
    model = _build_rechub_model(log, name, inputs).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)

    def score_batch(rows: Tensor) -> Tensor:
        # Slicing whole batches is faster than the library's own loader.
        return model({key: ids[rows] for key, ids in inputs.items()})

    @torch.no_grad()
    def score_split(rows: Tensor) -> np.ndarray:
        return torch.cat(list(map(score_batch, rows.split(4 * BATCH_SIZE)))).cpu().numpy()

    best_auc, scores = 0.0, np.empty(0)
    for _ in range(EPOCH_COUNT):
        model.train()
        for rows in train[torch.randperm(len(train))].split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy(score_batch(rows), labels[rows]).backward()
            optimizer.step()
        model.eval()
        if (auc := roc_auc_score(labels[validation].cpu(), score_split(validation))) <= best_auc:
            break
        best_auc, scores = auc, score_split(test)
    return scores


def _build_rechub_inputs(log: Log, has_labels: bool) -> dict[str, np.ndarray]:
    events = log.events
    earlier_counts = count_earlier_events(log, ["user"])[0]
    ends = np.arange(len(events)) - events.groupby("user").cumcount().to_numpy() + earlier_counts
    ages = np.arange(HISTORY_LENGTH, 0, -1)
    is_event = ages <= earlier_counts[:, None]
    rows = (ends[:, None] - ages) * is_event
    inputs = {key: events[key].factorize()[0] + 2 for key in log.request_fields + log.item_fields}
    inputs["outcome"] = events.label.to_numpy() * has_labels + 1
    inputs |= {f"past_{key}": inputs[key][rows] * is_event for key in [*log.item_fields, "outcome"]}
    return inputs | {"outcome": np.full(len(events), 3)}  # The target's own outcome is unknown.


def _build_rechub_model(log: Log, name: str, inputs: dict[str, Tensor]) -> nn.Module:
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import BST, DIN

    sizes = {key: (int(ids.max()) + 1, EMBEDDING_DIM) for key, ids in inputs.items()}
    token_fields = [*log.item_fields, "outcome"]
    arguments = (
        [SparseFeature(key, *sizes[key]) for key in log.request_fields],
        [SequenceFeature(f"past_{k}", *sizes[k], "concat", shared_with=k) for k in token_fields],
        [SparseFeature(key, *sizes[key]) for key in token_fields],
        {"dims": [256, 128], "dropout": DROPOUT},
    )
    if name == "DIN":
        return DIN(*arguments, {"dims": [36]})
    model = BST(*arguments, dropout=DROPOUT, max_seq_len=HISTORY_LENGTH + 1)
    # Our feed-forward width instead of 2,048, and only the paper's dropouts.
    (layer,), width = model.transformer_layers.layers, model.item_dim
    layer.linear1, layer.linear2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    layer.self_attn.dropout = layer.dropout.p = 0.0
    return model
