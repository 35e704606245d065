"""A model's own collection, with user tables and pooled features beside the item tables."""

import torch
import torchrec
from torchrec import KeyedJaggedTensor

from torchrec_ext import BSTLayer, DMTLayer, SequenceEncoder, TWINLayer

WIDTH, ITEM_DIM = 8, 16
# `history` and `target` index two tables, `price` serves only the target, and `liked` is pooled.
TABLES = {
    "user": (11, ["user"]),
    "item": (50, ["history", "liked", "target"]),
    "pretrained": (50, ["history", "target"]),
    "price": (5, ["target_price"]),
}
ID_LIMITS = {"user": 11, "history": 50, "liked": 50, "target": 50, "target_price": 5}
SHAPES = [(30, 2), (0, 1), (3, 0), (12, 3)]


def build_collection(kind, device=None, **options):
    """``kind`` is "sequence", "bag", or "wide" for bags with many more user tables."""
    options = {"weight_init_min": -1.0, "weight_init_max": 1.0} | options
    if kind != "sequence":
        options["pooling"] = torchrec.PoolingType.MEAN
    config = torchrec.EmbeddingBagConfig if kind != "sequence" else torchrec.EmbeddingConfig
    user_tables = {f"user_{index}": TABLES["user"] for index in range(4 * (kind == "wide"))}
    tables = [
        config(row_count, WIDTH, name, feature_names=list(features), **options)
        for name, (row_count, features) in (TABLES | user_tables).items()
    ]
    collection = (
        torchrec.EmbeddingBagCollection if kind != "sequence" else torchrec.EmbeddingCollection
    )
    return collection(tables, device=device)


def build_encoder(collection, out_of_range="error", **twin_options):
    layers = {
        "long": TWINLayer(ITEM_DIM, 2, 5, key_dtype=torch.float32, **twin_options),
        "short": BSTLayer(ITEM_DIM, 2, 4, dropout=0.0),
        "recent": DMTLayer(ITEM_DIM, 2, 6, window=500),
    }
    features = {"history_features": ["history"], "target_features": ["target", "target_price"]}
    return SequenceEncoder(collection, layers, out_of_range=out_of_range, **features)


def draw_requests(shapes=SHAPES, seed=0):
    """A dictionary of ID lists and time gaps for each (events, candidates)."""
    generator = torch.Generator().manual_seed(seed)

    def draw_request(events, candidates):
        lengths = {"user": 1, "history": events, "liked": events % 4}
        request = {
            name: torch.randint(limit, (lengths.get(name, candidates),), generator=generator)
            for name, limit in ID_LIMITS.items()
        }
        return request | {"gaps": 1000 * torch.rand(events, generator=generator)}

    return [draw_request(*shape) for shape in shapes]


def build_batch(requests, device="cpu"):
    """The features and the time gaps."""
    parts = [request[name] for name in ID_LIMITS for request in requests]
    features = KeyedJaggedTensor(
        list(ID_LIMITS),
        torch.cat([torch.zeros(0, dtype=torch.int64), *parts]).to(device),
        lengths=torch.tensor([len(part) for part in parts], dtype=torch.int64).to(device),
        stride=len(requests),
        length_per_key=[sum(len(request[name]) for request in requests) for name in ID_LIMITS],
    )
    return features, torch.cat([torch.zeros(0), *(r["gaps"] for r in requests)]).to(device)


def encode(model, requests, device="cpu"):
    """Every vector of the output, by name."""
    features, time_gaps = build_batch(requests, device)
    return flatten_output(model(features, time_gaps=time_gaps))


def flatten_output(output):
    others = {name: feature.values() for name, feature in output.sequences.items()}
    others |= {} if output.pooled is None else output.pooled.to_dict()
    return {"target": output.target, **output.interests, **others}


def compute_loss(outputs):
    return sum(
        (x * torch.linspace(-1, 2, x.shape[1], device=x.device)).sum() for x in outputs.values()
    )
