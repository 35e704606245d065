"""Real logs in which a tenth of the users and a tenth of the items have no training row."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

from benchmarks.harness import CONFIGS
from torchrec_ext.config.loading import load_config

# A user or an item is held out if its ID is a multiple of this.
_ID_MODULUS = 10


def write_held_out_data(dataset: str, source: Path, destination: Path) -> None:
    """Copies the files that ``configs/DATASET/ids.yaml`` reads, without those training rows."""
    data = load_config(CONFIGS / dataset / "ids.yaml").data
    destination.mkdir(parents=True, exist_ok=True)
    for path in (*source.glob(data.users.path), *source.glob(data.items.path)):
        shutil.copyfile(path, destination / path.name)
    separator = data.events.separator or ","
    for path in source.glob(data.events.path):
        with path.open() as lines, (destination / path.name).open("w") as output:
            if not (columns := data.events.columns):
                output.write(header := next(lines))
                columns = header.strip().split(separator)
            indices = [
                columns.index(c) for c in (data.user, data.item, data.split.column or data.time)
            ]
            for line in lines:
                values = line.split(separator)
                user, item, time = (int(values[index]) for index in indices)
                if time >= data.split.validation_from or (
                    user % _ID_MODULUS and item % _ID_MODULUS
                ):
                    output.write(line)


def compute_held_out_aucs(predictions: Path, task: str) -> list[float]:
    """Returns the AUC of the held-out users' rows, and of the held-out items' rows."""
    table = pq.read_table(predictions)
    labels, scores = (table[f"{name}_{task}"].to_numpy() for name in ("label", "score"))
    masks = (ids.to_numpy().astype(int) % _ID_MODULUS == 0 for ids in table.columns[:2])
    return [roc_auc_score(labels[mask], scores[mask]) for mask in masks]
