"""The contracts of every sequence module: on CPU over gloo and, with a GPU, on CUDA over NCCL.

The reference is the unsharded module on CPU, which other tests compare with the equations.
"""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist

from tests.modules import shared_tables
from tests.modules.requests import Request, build_features, make_requests
from tests.modules.test_twin import SHAPES, iterate_catalogue, make_twin
from tests.modules.transformers import BEHAVIOURS, make_bst, make_dmt
from tests.ranks import run_ranks
from tests.sharding import CPU, OPTIMIZERS, gather_state, shard, train

KINDS = "bag", "sequence"
# Each step's requests, and how many of them rank 0 takes.
STEPS = [(SHAPES, 2), (SHAPES, 0), ([(0, 2), (30, 2)], 1), (SHAPES, 5), (SHAPES, 3)]


def build_twin(kind, strategy):
    twin = make_twin(kind, recent=5, refresh_every=4, sharded_search=strategy)
    twin.key_table.steps += 10_000
    return twin


def build_encoder(kind):
    """Over a collection with pooled features, a target-only table and a frozen table."""
    collection = shared_tables.build_collection(kind)
    weights = collection.named_parameters()
    # A frozen table has its own kernel, with which CPU ranks would pad a wide collection.
    next(weight for name, weight in weights if "pretrained" in name).requires_grad_(kind == "wide")
    encoder = shared_tables.build_encoder(collection, refresh_every=2)
    encoder.layers["long"].key_table.steps += 10_000
    return encoder


MODULES = {
    "twin-fetch": functools.partial(build_twin, strategy="fetch"),
    "twin-owner": functools.partial(build_twin, strategy="owner"),
    "bst": functools.partial(make_bst, blocks=2),
    "bst-pooled": functools.partial(make_bst, readout="pooled"),
    "dmt": make_dmt,
    "encoder": build_encoder,
}


def draw_requests(name, shapes, seed=0):
    if name == "encoder":
        return shared_tables.draw_requests(shapes, seed)
    return make_requests(shapes, seed, BEHAVIOURS if name == "dmt" else ("history",), items=70)


def encode(name, model, requests, device):
    """Every output, as a dictionary of tensors with a row per candidate, request or ID."""
    if name == "encoder":
        return shared_tables.encode(model, requests, device)
    gaps = torch.tensor([e["gap"] for r in requests for e in r.histories["history"]], device=device)
    options = {} if name.startswith("twin") else {"time_gaps": {"history_item": gaps}}
    inputs = build_features(requests, BEHAVIOURS if name == "dmt" else ("history",))
    output = model(*(part.to(device) for part in inputs), **options)
    return {key: x for key, x in output._asdict().items() if isinstance(x, torch.Tensor)}


def train_and_evaluate(name, kind, device, layout=None):
    """Returns the outputs of each training and evaluation step, and the state after each phase."""
    torch.manual_seed(0)
    module = MODULES[name](kind).to(device)
    # With element-wise Adagrad, a wide collection would be padded like any other.
    algorithm = torch.optim.SGD if kind == "wide" else torch.optim.Adagrad
    model, optimizer = module, algorithm(module.parameters(), **OPTIMIZERS[algorithm])
    if layout:
        model, optimizer = shard(module, layout, device, algorithm)
    world_size, batches = dist.get_world_size() if layout else 1, []
    rank = dist.get_rank() if world_size > 1 else None
    for seed, (shapes, split) in enumerate(STEPS):
        requests = draw_requests(name, shapes, seed)
        batches.append({None: requests, 0: requests[:split], 1: requests[split:]}[rank])

    def compute_loss(model, requests):
        outputs = encode(name, model, requests, device)
        return shared_tables.compute_loss(outputs) / 100, outputs["target"]

    outputs = train(model, optimizer, compute_loss, batches, world_size)
    states = [gather_state(model, device)]
    with torch.no_grad():
        outputs += [
            x
            for batch in batches[:3]
            for _, x in sorted(encode(name, model.eval(), batch, device).items())
        ]
        if name.startswith("twin"):
            items = {None: range(55), 0: range(5), 1: range(5, 55)}[rank]
            module.refresh_keys(iterate_catalogue(items), freeze=True)
            outputs += [encode(name, model, batch, device)["interest"] for batch in batches]
            states.append(gather_state(model, device))
    return [output.cpu() for output in outputs], states


@functools.cache
def get_reference(name, kind):
    return train_and_evaluate(name, kind, CPU)


def assert_matches_reference(name, kind, rank_results, tolerance):
    expected_outputs, expected_states = get_reference(name, kind)
    outputs, states = zip(*rank_results, strict=True)
    actual = [[torch.cat(parts) for parts in zip(*outputs, strict=True)], *states]
    expected = [expected_outputs, *[expected_states] * len(states)]
    torch.testing.assert_close(
        {(name, kind): actual}, {(name, kind): expected}, rtol=tolerance, atol=tolerance
    )


def list_cases(layout, device_type):
    """On CPU, TorchRec's data-parallel sequence tables are wrong, so the encoder rejects them."""
    kinds = ["bag"] if (layout, device_type) == ("data_parallel", "cpu") else KINDS
    has_owners = layout in ("table_wise", "row_wise")
    skipped = {"bst-pooled"} if has_owners else {"bst-pooled", "twin-owner"}
    cases = [(name, kind) for name in MODULES for kind in kinds if name not in skipped]
    return [*cases, ("encoder", "wide")]


def train_each_case(layout, device_type):
    device = CPU if device_type == "cpu" else torch.device("cuda", torch.cuda.current_device())
    return [train_and_evaluate(*case, device, layout) for case in list_cases(layout, device_type)]


@pytest.mark.parametrize(
    ("layout", "world_size"),
    [
        ("table_wise", 1),
        ("table_wise", 2),
        ("row_wise", 2),
        ("column_wise", 2),
        ("data_parallel", 2),
    ],
)
def test_sharded_matches_unsharded(device, layout, world_size):
    """One rank has no requests in some steps, and Adagrad would reveal a second optimizer step."""
    backend, tolerance = ("gloo", 1e-4) if device == CPU else ("nccl", 1e-3)
    ranks = run_ranks(train_each_case, world_size, layout, device.type, backend=backend)
    for case, *rank_results in zip(list_cases(layout, device.type), *ranks, strict=True):
        assert_matches_reference(*case, rank_results, tolerance)


@pytest.mark.parametrize("name", MODULES)
def test_scores_are_batch_invariant(device, name):
    module, requests = MODULES[name]("bag").to(device).eval(), draw_requests(name, SHAPES)
    if name == "encoder":
        alone = [
            request | {key: request[key][index, None] for key in ("target", "target_price")}
            for request in requests
            for index in range(len(request["target"]))
        ]
    else:
        alone = [Request(r.histories, [c]) for r in requests for c in r.candidates]

    def score(batch):
        return encode(name, module, batch, device)["long" if name == "encoder" else "interest"]

    together = score(requests)
    torch.testing.assert_close(score(alone[::-1]).flip(0), together, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        torch.cat([score([r]) for r in alone]), together, rtol=1e-4, atol=1e-5
    )


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODULES)
def test_cuda_matches_cpu(name, kind):
    assert_matches_reference(
        name, kind, [train_and_evaluate(name, kind, torch.device("cuda"))], 1e-3
    )


@needs_gpu
@pytest.mark.parametrize(("keys", "expected"), [("fresh", 0), ("cached", 1)])
def test_cuda_synchronization_count(keys, expected):
    encoder = shared_tables.build_encoder(
        shared_tables.build_collection("sequence"), keys=keys
    ).cuda()
    batch, time_gaps = shared_tables.build_batch(shared_tables.draw_requests(), "cuda")
    encoder(batch, time_gaps=time_gaps)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            encoder(batch, time_gaps=time_gaps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    locations = [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]
    assert len(locations) == expected, locations


@needs_gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["twin-owner", "bst-pooled", "dmt"])
def test_cuda_graphs_match_eager(name):
    """Each shape recurs with other values, so a graph is replayed and not only recorded."""
    device, results = torch.device("cuda"), []
    for is_compiled in False, True:
        torch.manual_seed(0)
        module, tensors = MODULES[name]("sequence").to(device), []
        if is_compiled:
            module.compile_layers(mode="reduce-overhead")
        for seed in range(10):
            torch.compiler.cudagraph_mark_step_begin()
            module.zero_grad()
            requests = draw_requests(name, SHAPES[: 4 + seed % 2], seed)
            outputs = encode(name, module, requests, device)
            shared_tables.compute_loss(outputs).backward()
            gradients = [p.grad for p in module.parameters() if p.grad is not None]
            tensors += [x.detach().to(CPU, copy=True) for x in (*outputs.values(), *gradients)]
        results.append(tensors)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
