"""Small collections, and requests as plain lists, for the tests of the sequence modules."""

import random
from dataclasses import dataclass

import torch
import torchrec
from torchrec import KeyedJaggedTensor

ITEM_ROWS = {"item": 60, "author": 9, "tags": 7}
CROSS_ROWS = {"watch": 5, "liked": 2}
BAG_WIDTHS = {"item": 16, "author": 8, "tags": 8, "watch": 8, "liked": 16}


@dataclass
class Request:
    """Events and candidates are dictionaries from table name to ID, or to IDs for "tags"."""

    histories: dict
    candidates: list


def build_collection(kind, rows, prefixes, device=None):
    """``kind`` is "bag", with mixed widths, or "sequence"."""
    tables = [
        {
            "name": name,
            "num_embeddings": count,
            "embedding_dim": BAG_WIDTHS[name] if kind == "bag" else 8,
            "feature_names": [f"{prefix}_{name}" for prefix in prefixes],
            "weight_init_min": -1.0,
            "weight_init_max": 1.0,
        }
        for name, count in rows.items()
    ]
    if kind == "bag":
        configs = [
            torchrec.EmbeddingBagConfig(**t, pooling=torchrec.PoolingType.MEAN) for t in tables
        ]
        return torchrec.EmbeddingBagCollection(configs, device=device)
    return torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(**t) for t in tables], device)


def build_embeddings(kind, histories=("history",), device=None):
    """An item collection and a cross collection."""
    items = build_collection(kind, ITEM_ROWS, [*histories, "target"], device)
    return items, build_collection(kind, CROSS_ROWS, histories, device)


def build_item(number):
    """Catalogue items from 60 on share a row with an earlier one, as hashed IDs do."""
    tags = [(number + tag) % 7 for tag in range(number % 3)]
    return {"item": number % 60, "author": number % 9, "tags": tags}


def make_requests(shapes, seed=0, histories=("history",), items=60):
    """One request for each (events, candidates). An event's "gap" is in seconds."""
    rng = random.Random(seed)

    def history(length):
        gaps = sorted((rng.uniform(1, 1e6) for _ in range(length)), reverse=True)
        outcomes = ({"watch": rng.randrange(5), "liked": rng.randrange(2), "gap": g} for g in gaps)
        return [build_item(rng.randrange(items)) | outcome for outcome in outcomes]

    return [
        Request(
            {name: history(length // (index + 1)) for index, name in enumerate(histories)},
            [build_item(rng.randrange(items)) for _ in range(candidates)],
        )
        for length, candidates in shapes
    ]


def build_kjt(sequences, tables):
    """``sequences`` maps a feature prefix to each request's events."""
    keys, values, lengths = [], [], []
    for prefix, per_request in sequences.items():
        flat = [event for events in per_request for event in events]
        for table in tables:
            keys.append(f"{prefix}_{table}")
            if table == "tags":
                values += [tag for event in flat for tag in event[table]]
                lengths.append([len(event[table]) for event in flat])
            else:
                values += [event[table] for event in flat]
                lengths.append([len(events) for events in per_request])
    return KeyedJaggedTensor(
        keys,
        torch.tensor(values, dtype=torch.int64),
        lengths=torch.tensor([n for part in lengths for n in part], dtype=torch.int64),
        stride_per_key_per_rank=[[len(part)] for part in lengths],
    )


def build_features(requests, histories=("history",)):
    """The item and cross ``KeyedJaggedTensor``s."""
    past = {name: [request.histories[name] for request in requests] for name in histories}
    targets = {"target": [request.candidates for request in requests]}
    return build_kjt(past | targets, ITEM_ROWS), build_kjt(past, CROSS_ROWS)


def copy_float64_weights(module):
    """Leaf copies of the parameters, for a transcription of the equations."""
    return {n: p.detach().double().requires_grad_() for n, p in module.named_parameters()}


def get_vector(weights, event, tables):
    """An event's embeddings side by side, from `copy_float64_weights`."""
    parts = []
    for table in tables:
        (weight,) = (w for name, w in weights.items() if name.endswith(f".{table}.weight"))
        ids = event[table] if table == "tags" else [event[table]]
        parts.append(weight[ids].sum(0) / max(len(ids), 1))
    return torch.cat(parts)


def assert_same_outputs_and_gradients(module, actual, weights, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-4)
    direction = torch.randn_like(actual)
    (actual * direction).sum().backward()
    if expected.requires_grad:
        (expected * direction).sum().backward()
    for name, parameter in module.named_parameters():
        expected_gradient = weights[name].grad
        expected_gradient = (
            torch.zeros_like(weights[name]) if expected_gradient is None else expected_gradient
        )
        torch.testing.assert_close(
            parameter.grad.double(), expected_gradient, rtol=1e-3, atol=1e-4, msg=name
        )
