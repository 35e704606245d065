"""TorchRec's quantization, `torch.export` and AOTInductor, on a model with all five modules."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import global_settings
from torchrec.distributed.planner import ParameterConstraints
from torchrec.inference.modules import quantize_inference_model, shard_quant_model

from tests.modules.requests import build_features, make_requests
from tests.modules.shared_tables import (
    ID_LIMITS,
    TABLES,
    build_batch,
    build_collection,
    build_encoder,
    draw_requests,
    encode,
)
from tests.modules.test_twin import SHAPES, count_projected_keys, iterate_catalogue, make_twin
from tests.modules.transformers import BEHAVIOURS, make_bst, make_dmt, run
from torchrec_ext import AdaF2M2, AutoInt


def assert_close_to_quantization_error(actual, expected):
    for name in expected:
        assert 0 < (actual[name] - expected[name]).abs().mean() < 0.03, name


@pytest.mark.parametrize("kind", ["bag", "sequence"])
def test_quantized_encoder_scores_like_the_float_one(kind):
    encoder = build_encoder(build_collection(kind)).eval()
    expected = encode(encoder, draw_requests())
    quantized = quantize_inference_model(copy.deepcopy(encoder))
    assert "quant" in type(quantized.item_embeddings).__module__
    assert_close_to_quantization_error(encode(quantized, draw_requests()), expected)


def copy_quantized_rows(state, collection):
    """`shard_quant_model` allocates empty tables, whose rows have no padding at the end."""
    weights = {key.split(".")[-2]: value for key, value in state.items() if key.endswith(".weight")}
    for kernel, config in collection.tbes_configs().items():
        shards = kernel.split_embedding_weights(split_scale_shifts=False)
        for (shard, _), table in zip(shards, config.embedding_tables, strict=True):
            rows = weights[table.name][table.local_metadata.shard_offsets[0] :]
            shard.copy_(rows[: shard.shape[0], : shard.shape[1]])


@pytest.mark.parametrize("layout", ["table_wise", "row_wise"])
@pytest.mark.parametrize("kind", ["bag", "sequence"])
def test_sharded_quantized_encoder_scores_like_the_unsharded_one(kind, layout, monkeypatch):
    # Otherwise TorchRec places the shards on CUDA.
    monkeypatch.setattr(global_settings, "PROPOGATE_DEVICE", True)
    encoder = quantize_inference_model(build_encoder(build_collection(kind)).eval())
    expected, state = encode(encoder, draw_requests()), encoder.item_embeddings.state_dict()
    constraints = {name: ParameterConstraints([layout]) for name in TABLES}
    sharded, _ = shard_quant_model(encoder, 2, "cpu", "cpu", constraints=constraints)
    copy_quantized_rows(state, sharded.item_embeddings)
    actual = encode(sharded, draw_requests())
    if (kind, layout) == ("bag", "row_wise"):
        # TorchRec's own mean of a bag is wrong in this case.
        del actual["liked"], expected["liked"]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("make", [make_bst, make_dmt])
def test_quantized_transformer_scores_like_the_float_one(make):
    module, requests = make().eval(), make_requests(SHAPES, histories=BEHAVIOURS)
    expected = run(module, requests)._asdict()
    actual = run(quantize_inference_model(module), requests)._asdict()
    assert_close_to_quantization_error(actual, expected)


def test_quantization_leaves_the_key_table_valid():
    twin, batch = make_twin(key_dtype=torch.float16).eval(), build_features(make_requests(SHAPES))
    twin.refresh_keys(iterate_catalogue(range(60)), freeze=True)
    expected = twin(*batch)
    quantize_inference_model(twin)
    assert count_projected_keys(twin, twin, batch) == 0
    assert_close_to_quantization_error({0: twin(*batch).interest}, {0: expected.interest})
    twin.refresh_keys(iterate_catalogue(range(60)), freeze=True)
    assert count_projected_keys(twin, twin, batch) == 0


class Ranker(nn.Module):
    """TWIN, BST and DMT, then AdaF²M² around AutoInt. Its inputs are plain tensors."""

    def __init__(self, kind):
        super().__init__()
        self.encoder = build_encoder(build_collection(kind))
        self.dims = dict.fromkeys(["target", "long", "short", "recent"], 8)
        self.head = AdaF2M2(AutoInt(self.dims, layers=1), self.dims, id_fields=["target"])

    def forward(self, values, lengths, time_gaps):
        batch = KeyedJaggedTensor(list(ID_LIMITS), values, lengths=lengths.flatten())
        output = self.encoder(batch, time_gaps=time_gaps)
        vectors = {"target": output.target, **output.interests}
        return self.head({name: vectors[name][:, -8:] for name in self.dims}).logits


def build_inputs(shapes):
    batch, time_gaps = build_batch(draw_requests(shapes))
    return batch.values(), batch.lengths().view(len(ID_LIMITS), -1), time_gaps


OTHER_BATCHES = [
    [(40, 5), (2, 1), (9, 2), (0, 4), (17, 1), (6, 0), (1, 1)],
    [(20, 1)],
    [(0, 3)],
    [(700, 3), (130, 2), (4, 1)],
]


def export_ranker(ranker):
    dynamic = torch.export.Dim.DYNAMIC
    shapes = {0: dynamic}, {1: dynamic}, {0: dynamic}
    return torch.export.export(ranker, build_inputs(SHAPES), dynamic_shapes=shapes)


@pytest.mark.parametrize("kind", ["bag", "sequence"])
def test_exported_ranker_takes_other_batch_sizes(kind):
    ranker = Ranker(kind).eval()
    program = export_ranker(ranker)
    assert "torchrec_ext" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
    module = program.module()
    for inputs in map(build_inputs, OTHER_BATCHES):
        torch.testing.assert_close(module(*inputs), ranker(*inputs))


LOAD_AND_SCORE = """
import sys, torch, torch._inductor
model = torch._inductor.aoti_load_package(sys.argv[1])
for inputs, expected in torch.load(sys.argv[2]):
    torch.testing.assert_close(model(*inputs), expected, rtol=1e-4, atol=1e-5)
assert not {"torchrec_ext", "torchrec", "fbgemm_gpu"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_aotinductor_package_scores_without_our_package(tmp_path):
    ranker, package = Ranker("bag").eval(), str(tmp_path / "ranker.pt2")
    # Compiler optimization would only make the test slower.
    options = {"aot_inductor.compile_wrapper_opt_level": "O0"}
    torch._inductor.aoti_compile_and_package(
        export_ranker(ranker), package_path=package, inductor_configs=options
    )
    cases = [(inputs, ranker(*inputs).detach()) for inputs in map(build_inputs, OTHER_BATCHES)]
    torch.save(cases, tmp_path / "cases.pt")
    command = [sys.executable, "-c", LOAD_AND_SCORE, package, tmp_path / "cases.pt"]
    subprocess.run(command, check=True, timeout=100, cwd=tmp_path)
