"""What the tests of BST and DMT share: small modules, their inputs, and a block's equations."""

import torch

from tests.modules.requests import (
    CROSS_ROWS,
    ITEM_ROWS,
    build_embeddings,
    build_features,
    get_vector,
)
from torchrec_ext import BST, DMT

SHAPES = [(40, 3), (0, 1), (4, 2), (25, 0), (90, 1)]
BEHAVIOURS = ("history", "cart")
HEADS, LENGTH, CART_LENGTH, WINDOW = 4, 18, 3, 3e5


def make_bst(kind="bag", device=None, **options):
    options = {"heads": HEADS, "length": LENGTH, "dropout": 0.0} | options
    return BST(*build_embeddings(kind, device=device), multi_valued=["tags"], **options)


def make_dmt(kind="bag", device=None, **options):
    lengths = {"history_item": LENGTH, "cart_item": CART_LENGTH}
    options = {"heads": HEADS, "lengths": lengths, "windows": {"history_item": WINDOW}} | options
    return DMT(*build_embeddings(kind, BEHAVIOURS, device), multi_valued=["tags"], **options)


def run(model, requests):
    """Calls either module, which may be wrapped for sharding."""
    gaps = torch.tensor([event["gap"] for r in requests for event in r.histories["history"]])
    if isinstance(getattr(model, "module", model), BST):
        return model(*build_features(requests), time_gaps=gaps)
    return model(*build_features(requests, BEHAVIOURS), time_gaps={"history_item": gaps})


def perturb_parameters(module):
    """Moves every parameter off its initial value, so that none can be ignored unnoticed."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module


def get_event_token(weights, event):
    return torch.cat(
        [get_vector(weights, event, ITEM_ROWS), get_vector(weights, event, CROSS_ROWS)]
    )


def get_target_token(weights, path, candidate):
    stand_in = weights[f"{path}.target_token.stand_in"]
    return torch.cat([get_vector(weights, candidate, ITEM_ROWS), stand_in])


def evaluate_block(weights, path, X, M, slope):
    """Queries ``X`` over a memory ``M``, with every token projected."""

    def w(name):
        return weights[f"{path}.{name}"]

    def norm(x, name):
        centred = x - x.mean(1, keepdim=True)
        scaled = centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
        return scaled * w(f"{name}.weight") + w(f"{name}.bias")

    projections = zip(*(W.chunk(HEADS) for W in w("Wqkv.weight").chunk(3)), strict=True)
    heads = [
        ((X @ Wq.T) @ (M @ Wk.T).T / len(Wq) ** 0.5).softmax(1) @ (M @ Wv.T)
        for Wq, Wk, Wv in projections
    ]
    S = norm(X + torch.cat(heads, 1) @ w("Wo.weight").T, "norm1")
    hidden = S @ w("W1.weight").T + w("W1.bias")
    return norm(S + hidden.maximum(slope * hidden) @ w("W2.weight").T + w("W2.bias"), "norm2")
