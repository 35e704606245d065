"""Times the modules through each Python interface, at sizes that nothing was tuned on."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torchrec
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import docs_tables
from benchmarks.harness import Step, format_table, measure_milliseconds
from benchmarks.model_rows import META, make_step, shard_model, start_single_rank
from benchmarks.workloads import Batch, draw_features, draw_lengths
from torchrec_ext import AdaF2M2, AutoInt, BSTLayer, DMTLayer, SequenceEncoder, TWINLayer
from torchrec_ext.modules.key_table import KeyTable
from torchrec_ext.ops.jagged import to_offsets

CPU = torch.device("cpu")
REQUEST_COUNTS = 4, 40, 400
ROW_COUNT, WIDTH, CANDIDATES, FIELD_COUNT = 50_000, 48, 3, 20
# Each model's layer, and its longest history.
LAYERS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "TWIN": (partial(TWINLayer, WIDTH, heads=3, top_k=60), 6000),
    "BST": (partial(BSTLayer, WIDTH, length=80), 80),
    "DMT": (partial(DMTLayer, WIDTH, length=80), 80),
}


class Encoder(nn.Module):
    """An encoder of one layer."""

    def __init__(self, collection: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        self.encoder = SequenceEncoder(collection, {"interest": layer})

    def forward(self, features: KeyedJaggedTensor, time_gaps: Tensor) -> tuple[Tensor, Tensor]:
        output = self.encoder(features, time_gaps=time_gaps)
        return output.interests["interest"], output.target


class ExportableEncoder(Encoder):
    """Takes plain tensors, which `torch.export` requires."""

    def forward(self, ids: Tensor, lengths: Tensor, time_gaps: Tensor) -> tuple[Tensor, Tensor]:
        features = KeyedJaggedTensor(["history", "target"], ids, lengths=lengths.flatten())
        return super().forward(features, time_gaps)


def build_collection(kind: str, device: torch.device) -> nn.Module:
    options = {"name": "item", "feature_names": ["history", "target"]}
    if kind == "bags":
        table = torchrec.EmbeddingBagConfig(ROW_COUNT, WIDTH, **options)
        return torchrec.EmbeddingBagCollection([table], device=device)
    tables = [torchrec.EmbeddingConfig(ROW_COUNT, WIDTH, **options)]
    collection = torchrec.EmbeddingCollection(tables, device)
    if kind == "sequence":
        return collection
    policy = mc_modules.LFU_EvictionPolicy()
    remapper = mc_modules.MCHManagedCollisionModule(ROW_COUNT, device, policy, eviction_interval=8)
    remappers = mc_modules.ManagedCollisionCollection({"item": remapper}, tables)
    return ManagedCollisionEmbeddingCollection(collection, remappers)


def draw_batch(request_count: int, longest: int) -> Batch:
    lengths = {"history": draw_lengths(request_count, longest, CPU)}
    lengths["target"] = torch.full((request_count,), CANDIDATES)
    features = draw_features(lengths, ROW_COUNT)
    return features, {"time_gaps": 10 ** (7 * torch.rand(features["length_per_key"][0]))}


def make_layer_step(layer: nn.Module, batch: Batch) -> Step:
    features, options = batch
    history, target = (torch.randn(n, WIDTH).requires_grad_() for n in features["length_per_key"])
    offsets = [to_offsets(lengths) for lengths in features["lengths"].view(2, -1)]
    inputs = history, target, *layer.parameters()
    return lambda: torch.autograd.grad(
        layer(target, history, *offsets, **options).sum(), inputs, allow_unused=True
    )


def make_exported_step(layer: nn.Module, batch: Batch) -> Step:
    inputs = batch[0]["values"], batch[0]["lengths"].view(2, -1), batch[1]["time_gaps"]
    model = ExportableEncoder(build_collection("bags", CPU), layer).eval()
    return partial(torch.no_grad()(torch.export.export(model, inputs).module()), *inputs)


def iterate_sequence_steps(name: str, request_count: int) -> Iterator[tuple[str, Step]]:
    build_layer, longest = LAYERS[name]
    batches = [draw_batch(request_count, longest) for _ in range(8)]

    def build_encoder(kind: str, device: torch.device) -> nn.Module:
        model = Encoder(build_collection(kind, device), build_layer())
        root = shard_model(model, CPU) if device == META else model
        for module in model.modules():
            if isinstance(module, KeyTable):
                module.steps += 10**6  # Past the refresh period's warm-up.
        return root

    step = partial(make_step, batches=batches, device=CPU)
    yield "Layer alone", make_layer_step(build_layer(), batches[0])
    yield "Encoder, unsharded", step(build_encoder("sequence", CPU))
    yield "Sharded `EmbeddingCollection`", step(build_encoder("sequence", META))
    yield "Sharded `EmbeddingBagCollection`", step(sharded := build_encoder("bags", META))
    yield "Sharded managed collisions", step(build_encoder("managed", META))
    yield "Inference, sharded", step(sharded.eval())
    yield "Inference, quantized", step(quantize_inference_model(build_encoder("bags", CPU).eval()))
    yield "Inference, `torch.export`", make_exported_step(build_layer(), batches[0])


def iterate_field_steps(name: str, request_count: int) -> Iterator[tuple[str, Step]]:
    """These two models read the output of the caller's lookup, so they have one interface."""
    fields = {f"field_{index}": WIDTH for index in range(FIELD_COUNT)}
    vectors = {field: torch.randn(request_count * CANDIDATES, WIDTH) for field in fields}
    labels = torch.rand(request_count * CANDIDATES).round()
    if name == "AutoInt":
        model = AutoInt(fields)
        yield "Layer alone", lambda: model(vectors).sum().backward()
    else:
        network = nn.Sequential(nn.Linear(FIELD_COUNT * WIDTH, 256), nn.ReLU(), nn.Linear(256, 1))
        model = AdaF2M2(network, fields, id_fields=["field_0", "field_1"])
        yield "Layer alone", lambda: model(vectors).loss(labels).backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write-docs", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if start_single_rank() != CPU:
        parser.error("this benchmark runs on CPU, so set CUDA_VISIBLE_DEVICES=''")
    torch.manual_seed(0)
    times: dict[tuple[str, str], list[str]] = {}
    for name in *LAYERS, "AutoInt", "AdaF²M²":
        iterate_steps = iterate_sequence_steps if name in LAYERS else iterate_field_steps
        for request_count in REQUEST_COUNTS:
            for interface, step in iterate_steps(name, request_count):
                measure_milliseconds(step, at_least=0.1, multiple=8 if name == "TWIN" else 1)
                milliseconds = measure_milliseconds(step, at_least=0.3)
                print(name, interface, request_count, f"{milliseconds:.1f} ms", file=sys.stderr)
                times.setdefault((name, interface), []).append(f"{milliseconds:.1f} ms")
    header = ["Model", "Interface", *(f"{count} requests" for count in REQUEST_COUNTS)]
    print(table := format_table(header, *([*key, *row] for key, row in times.items())))
    if options.write_docs:
        docs_tables.replace_section("interfaces", table)


if __name__ == "__main__":
    main()
