"""The examples learn. `make test-slow` also launches one through torchx, in `test_docs.py`."""

import io
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.ranks import run_ranks
from torchrec_ext import load_plan
from torchrec_ext.distributed.checkpoints import Checkpoints, read_rows
from torchrec_ext.distributed.tables import get_placements

EXAMPLES = Path(__file__).parents[1] / "examples"
DROP_IN_EXAMPLES = sorted(path.name for path in EXAMPLES.glob("drop_in_*.py"))
DLRM_TABLES, ENCODER_TABLES = "dlrm.sparse_arch.embedding_bag_collection", "encoder.item_embeddings"


def parse_value(output, label):
    return float(re.search(rf"{label}:? ([\d.]+)", output)[1])


def run_example(name, *arguments):
    """Runs a script in this rank's existing process group, and returns its output."""
    functions = dict.fromkeys(["init_process_group", "destroy_process_group"], mock.DEFAULT)
    with (
        mock.patch.multiple(dist, **functions),
        mock.patch("torch.cuda.is_available", return_value=dist.get_backend() == "nccl"),
        mock.patch("sys.argv", [name, *arguments]),
        redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


def run_all_examples(directory):
    """One process per rank runs them all, so that it loads the kernels once."""
    sys.path.insert(0, str(EXAMPLES))
    names = [*DROP_IN_EXAMPLES, "raw_ids_twin.py", "upgrade_dlrm.py"]
    return {name: run_example(name, directory) for name in names}


def check_dlrm_upgrade(output, directory):
    dlrm_loss = parse_value(output, "of DLRM")
    assert dlrm_loss < parse_value(output, "initial") - 0.02
    assert parse_value(output, "after loading") == pytest.approx(dlrm_loss, abs=2e-4)
    # The least possible expected loss without the history is 0.60.
    assert parse_value(output, "with the history") < 0.5
    assert 0 < parse_value(output, "mean quantization error") < 0.002

    old_plan, new_plan = (
        get_placements(load_plan(directory / f"{name}-plan.json")) for name in ("dlrm", "upgraded")
    )
    assert sorted(name for _, name in new_plan) == ["item", "twin_keys", "user"]
    old, new = (Checkpoints(directory / name).latest for name in ("dlrm", "upgraded"))
    for name in "user", "item":
        assert new_plan[ENCODER_TABLES, name] == old_plan[DLRM_TABLES, name]
        before, after = (
            read_rows(checkpoint, f"{path}.embedding_bags.{name}.weight", 0, 200).flatten()
            for checkpoint, path in [(old, DLRM_TABLES), (new, ENCODER_TABLES)]
        )
        # The table has trained further from its saved values. A new one would give about 0.
        assert 0.7 < F.cosine_similarity(before, after, dim=0) < 0.999


@pytest.mark.timeout(400)
def test_examples_learn_on_two_ranks(tmp_path, subtests):
    outputs = run_ranks(run_all_examples, 2, tmp_path, timeout=380)[0]
    for name in DROP_IN_EXAMPLES:
        with subtests.test(name):
            output = outputs[name]
            assert parse_value(output, "final") < 0.85 * parse_value(output, "initial")
            # The model's own collection stays pipelined. An encoder's collections can't be.
            assert re.search(r"pipelined: \['[\w.]+'\]", output)
    # The least possible loss without the history, or without the target, is ln(2) / 2 = 0.35.
    assert parse_value(outputs["raw_ids_twin.py"], "held-out loss") < 0.2
    check_dlrm_upgrade(outputs["upgrade_dlrm.py"], tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
@pytest.mark.timeout(300)
def test_examples_learn_on_cuda(tmp_path):
    outputs = run_ranks(run_all_examples, 1, tmp_path, timeout=280, backend="nccl")[0]
    assert parse_value(outputs.pop("upgrade_dlrm.py"), "with the history") < 0.5
    for name, output in outputs.items():
        assert parse_value(output, "final") < 0.85 * parse_value(output, "initial"), name
