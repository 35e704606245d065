import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.serving.served import get_scores, write_rows
from torchrec_ext import Scorer
from torchrec_ext.cli import app
from torchrec_ext.errors import UserError
from torchrec_ext.serving import export_files, weights
from torchrec_ext.serving.export import export
from torchrec_ext.serving.predict import predict


@pytest.fixture
def copy(shop, tmp_path):
    return shutil.copytree(shop.export, tmp_path / "copy")


def update_checksum(path):
    manifest = json.loads((path.parent / "export.json").read_text())
    manifest["sha256"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    (path.parent / "export.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("bits", "dtype", "error"), [(16, torch.float16, 2e-4), (8, torch.int8, 2e-3)]
)
def test_quantized_tables_stay_packed_and_give_close_scores(
    shop, tmp_path, monkeypatch, bits, dtype, error
):
    monkeypatch.setattr(weights, "_BLOCK_VALUES", 40)
    out, rows = tmp_path / "export", write_rows(tmp_path / "rows.parquet", shop.test_rows)
    arguments = ["export", str(shop.run), "--out", str(out), "--bits", str(bits)]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    predict(out, rows, tmp_path / "out.parquet", shop.log_file)
    differences = get_scores(pq.read_table(tmp_path / "out.parquet")) - shop.get_trainer_scores()
    assert 0 < np.abs(differences).mean() < error
    modules = Scorer.load(out)._engine.ranker.modules()
    assert {m.weight.dtype for m in modules if isinstance(m, weights.PackedTable)} == {dtype}


def test_keys_come_from_the_exported_tables_and_are_used(served):
    ranker = served("twin").scorer._engine.ranker
    twin, sequences = ranker.fields.interests[0], ranker.fields.sequences
    keys = twin.key_table.collection.embeddings["twin_keys"].weight
    assert not twin.is_exact
    assert keys[2:].any(1).all()
    # Wh is square, so a key gives back the item's vectors, of which the second is its ID's.
    vectors = torch.linalg.solve(twin.attention.Wh.weight, keys[2:, :32].T).T
    table = sequences.item_embeddings[1].embeddings["item_id"].weight
    assert_allclose(vectors[:, 16:24], table[2:], atol=1e-5)


def test_export_has_no_path_pickle_or_bias_network(shop, served):
    files = [file for file in shop.export.rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".yaml", ".arrow", ".safetensors"}
    assert not any(bytes(shop.run.parent) in file.read_bytes() for file in files)
    assert len({file.stat().st_mode for file in files}) == 1
    assert not any("display" in n for n in load_file(served("dmt").export / "weights.safetensors"))


def test_any_damaged_or_missing_file_is_named(copy):
    for file in [file for file in copy.rglob("*") if file.is_file()]:
        original = file.read_bytes()
        file.write_bytes(original[:-2])
        with pytest.raises(UserError, match=file.name):
            Scorer.load(copy)
        file.unlink()
        with pytest.raises(UserError, match=file.name):
            Scorer.load(copy)
        file.write_bytes(original)


def test_unsupported_version_is_rejected(copy, monkeypatch):
    monkeypatch.setattr(export_files, "VERSION", 2)
    with pytest.raises(UserError, match="version 1; expected 2"):
        Scorer.load(copy)


def test_mismatched_weights_are_named(copy):
    state, name = load_file(copy / "weights.safetensors"), "fields.pooled.embedding_bags.tab.weight"
    save_file(state | {name: state[name][1:].clone()}, copy / "weights.safetensors")
    update_checksum(copy / "weights.safetensors")
    with pytest.raises(UserError, match=rf"{name} is torch.float32 \[3, 8\] in the weights"):
        Scorer.load(copy)


def test_config_runs_no_code(copy):
    (copy / "config.yaml").write_text(f"!!python/object/apply:os.mkdir ['{copy}/ran']")
    update_checksum(copy / "config.yaml")
    with pytest.raises(UserError, match=r"config\.yaml"):
        Scorer.load(copy)
    assert not (copy / "ran").exists()


def test_failed_export_overwrites_nothing_and_leaves_no_files(shop, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"already exists.*--overwrite"):
        export(shop.run, shop.export)
    with pytest.raises(UserError, match="got 4"):
        export(shop.run, tmp_path / "out", 4)
    with pytest.raises(UserError, match="not a run"):
        export(shop.export, tmp_path / "out")
    with pytest.raises(UserError, match="not an export"):
        Scorer.load(shop.run)

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(export_files, "save_file", raise_disk_full)
    with pytest.raises(UserError, match="No space"):
        export(shop.run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_overwrite_replaces_only_an_export(shop, copy, tmp_path):
    (tmp_path / ".copy.123.partial").mkdir()
    export(shop.run, copy, 8, overwrite=True)
    assert json.loads((copy / "export.json").read_text())["bits"] == 8
    for path in tmp_path, copy / "config.yaml":
        with pytest.raises(UserError, match="not an export"):
            export(shop.run, path, overwrite=True)
    assert list(tmp_path.iterdir()) == [copy]


def test_loaded_export_maps_none_of_its_files(shop, copy):
    """A copy over a mapped file would change the loaded model, or kill it with SIGBUS."""
    scorer = Scorer.load(copy)
    candidates = [{name: row[name] for name in scorer.candidate_columns} for row in shop.test_rows]
    assert str(copy) not in Path("/proc/self/maps").read_text()
    # The default time is now, and time features would differ between the two calls.
    time = 2 * 10**9
    expected = scorer.score(None, [], candidates, time=time).combined
    for file in copy.rglob("*.*"):
        file.write_bytes(b"")
    assert_allclose(scorer.score(None, [], candidates, time=time).combined, expected, rtol=0)
