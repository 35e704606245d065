"""Writes the simulated inputs, the stored files and the expected results in aab8df0/.

They are the record of a release, so never regenerate them to make a test pass. Run this with that
release's code and stack (Python 3.12 and TorchRec 1.8, which `make test-previous` installs):

    release=$(mktemp -d) && git archive aab8df0 | tar -x -C "$release"
    PYTHONPATH=$release .venv-previous/bin/python tests/compatibility/generate.py
"""

import contextlib
import csv
import json
import os
import random
import shutil
import signal
import tarfile
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import scenarios
import torch
import torchrec
from scenarios import run_cli

import torchrec_ext
from tests.ranks import run_ranks
from torchrec_ext import save_plan
from torchrec_ext.config.sharding import TableConstraints
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.distributed.planning import make_plan

FIXTURES = Path(__file__).resolve().with_name("aab8df0")
START = datetime(2024, 1, 1, tzinfo=UTC)


def write_csv(name, rows, **options):
    with (FIXTURES / name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n", **options)
        writer.writeheader()
        writer.writerows(rows)


def write_json(name, value):
    """One line for each entry, with the digits that float32 has."""
    value = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.7g}"))
    if isinstance(value, list):
        text = "[\n" + ",\n".join(map(json.dumps, value)) + "\n]\n"
    else:
        lines = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
    (FIXTURES / name).write_text(text)


def format_time(hour):
    return (START + timedelta(hours=hour)).isoformat()


def simulate_log(rng):
    users = [
        {"user": f"u{n}", "city": ["Oslo", "東京", None][n % 3], "age": 20 + 5 * n}
        for n in range(7)
    ]
    items = [
        {
            "id": n,
            "topic": f"t{n % 4}",
            "brand": f"{n % 7:03}",
            "tags": "|".join(rng.sample("abcde", n % 3)),
            "title": f"Simulated item ({2000 + n % 3})",
            "price": round(rng.uniform(1, 99), 2) if n % 9 else None,
        }
        for n in range(38)
    ]

    def simulate_request(user, hour):
        for slot, item in enumerate(rng.sample(range(40), rng.randint(1, 4))):
            yield {
                "user": f"u{user}",
                "item": item,
                "time": format_time(hour),
                "request": f"r{user}-{hour}",
                "source": "bot" if rng.random() < 0.03 else "app",
                "slot": slot,
                "page": hour % 2,
                "device": ["phone", "web", None][hour % 3],
                "battery": hour % 100,
                "zoom": [1.0, 1.1, 2.5][user % 3],
                "click": str(rng.random() < 0.2 + item % 4 / 5).lower(),
                "seconds": round(rng.uniform(0, 40 + 10 * (item % 3)), 1),
            }

    def simulate_rows(user_count, hours, request_count):
        return [
            row
            for user in range(user_count)
            for hour in rng.sample(hours, request_count)
            for row in simulate_request(user, hour)
        ]

    write_csv("users.csv", users)
    write_csv("items.csv", items, delimiter=";")
    write_csv("events.csv", simulate_rows(8, range(200), 24))
    write_csv("candidates.csv", simulate_rows(9, range(100, 220), 1))
    request = {
        "user": "u1",
        "candidates": [0, 5, 10, 19, 39, {"item": "new", "topic": "t2", "tags": "a|c"}],
        "time": format_time(201),
        "context": {"device": "web", "battery": 40, "zoom": 1.1},
    }
    write_json("scorer_request.json", request)


def simulate_module_inputs(rng):
    def simulate_request(user, length):
        history, targets = rng.sample(range(24), length), rng.sample(range(24), 2)
        return {
            "user": [user],
            "item": history,
            "tags": [[item // 2, item // 3][: item % 3] for item in history],
            "rating": rng.choices(range(6), k=length),
            "time_gaps": sorted(rng.sample(range(1, 9000), length), reverse=True),
            "cart": rng.sample(range(24), length // 3),
            "target_item": targets,
            "target_tags": [[item // 2, item // 3][: item % 3] for item in targets],
            "labels": rng.choices((0, 1), k=2),
            "dense": [round(rng.gauss(), 2) for _ in range(12)],
            "active_days": [rng.randrange(8)],
            "counts": rng.sample(range(500), 2),
        }

    lengths = 12, 0, 3, 9, 16, 1
    write_json("requests.json", [simulate_request(*entry) for entry in enumerate(lengths)])


def write_state_dicts():
    Path("modules").mkdir()
    for name, module in scenarios.build_modules().items():
        # Parameters that start as zeros or ones would hide a failure to load them.
        for parameter in module.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
        if name == "twin":
            scenarios.compute_outputs(name, module)  # Advances the key table's counters.
            requests = scenarios.read_json("requests.json")
            module.refresh_keys([scenarios.build_kjt(requests, "item", "tags")])
        torch.save(module.state_dict(), f"modules/{name}.pt")
        yield f"modules/{name}", scenarios.compute_outputs(name, module.eval())


def write_plans():
    Path("plans").mkdir()
    constraints = {
        "item": TableConstraints(sharding="row_wise"),
        "twin_keys": TableConstraints(sharding="row_wise"),
        "rating": TableConstraints(sharding="table_wise"),
        "user": TableConstraints(sharding="column_wise", column_width=4),
        "cart": TableConstraints(sharding="data_parallel"),
    }
    cuda_constraints = {
        "item": TableConstraints(
            sharding="row_wise", kernel="fused_uvm_caching", cache_load_factor=0.25
        ),
        "rating": TableConstraints(sharding="table_row_wise", kernel="fused_uvm"),
    }
    for device, world_size in scenarios.PLANS.items():
        model = scenarios.UserModel(torch.device("meta"))
        plan = make_plan(
            model,
            world_size=world_size,
            local_size=min(world_size, 8),
            device_type=device,
            batch_size=4,
            lookups={},
            constraints=constraints | (cuda_constraints if device == "cuda" else {}),
        )
        save_plan(plan, f"plans/{device}.json", model, world_size=world_size)
        yield f"plans/{device}", scenarios.describe_tables(plan)


def write_checkpoint():
    torch.manual_seed(0)
    model, optimizer = scenarios.build_model_and_optimizer()
    scenarios.train_steps(model, optimizer, 4)
    Checkpoints("checkpoints").save(4, model, optimizer, {"step": 4}, best=True)


def train_until_sigterm(*arguments):
    """Stops mid-epoch, one step after the first validation, so the best isn't the latest."""
    from torchrec_ext.training.loop import Trainer

    advance = Trainer._advance

    def advance_and_signal(trainer, *step):
        if not advance(trainer, *step):
            return False
        signal.raise_signal(signal.SIGTERM)
        return True

    with mock.patch.object(Trainer, "_advance", advance_and_signal):
        return run_cli(*arguments)


def write_runs():
    for name in scenarios.RUNS:
        function, status = (train_until_sigterm, 143) if name == "ranker" else (run_cli, 0)
        arguments = "train", f"{name}.yaml", "--out", f"runs/{name}"
        assert run_ranks(function, 2, *arguments) == [status, status]
    for name, (run, bits) in scenarios.EXPORTS.items():
        assert run_cli("export", f"runs/{run}", "--out", f"exports/{name}", "--bits", bits) == 0


def write_archives():
    """Compressed, because a checkpoint has over a kilobyte of padding for each tensor."""

    def remove_host_details(entry):
        # TensorBoard puts the host's name in its files' names.
        if "tensorboard" not in entry.name:
            return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
        return None

    # The only edit: a run records its data's absolute path, so tests override data.root.
    for path in Path().glob("runs/*/config.yaml"):
        path.write_bytes(path.read_bytes().replace(bytes(Path.cwd()), b"/simulated"))
    for directory in ("modules", "plans", "checkpoints", "runs", "exports"):
        with tarfile.open(FIXTURES / f"{directory}.tar.xz", "w:xz") as archive:
            archive.add(directory, filter=remove_host_details)


def compute_results():
    yield "checkpoints/stored", scenarios.read_checkpoint("best")[1]
    run_ranks(scenarios.resume_checkpoint, 2)
    yield "checkpoints/resumed", scenarios.read_checkpoint("latest")[1]
    for name in scenarios.RUNS:
        yield f"runs/{name}/predict", scenarios.predict_scores(f"runs/{name}", "data.root=.")
        if name != "ranker":
            yield f"runs/{name}/metrics", scenarios.read_metrics(f"runs/{name}")
    for name in scenarios.EXPORTS:
        export = f"exports/{name}"
        yield f"{export}/scorer", scenarios.score_request(export)
        yield f"{export}/predict", scenarios.predict_scores(export, "--history", "events.csv")
    arguments = "train", "ranker.yaml", "--out", "runs/ranker", "--resume"
    assert run_ranks(run_cli, 2, *arguments) == [0, 0]
    yield "resumed/scores", scenarios.read_scores("runs/ranker/predictions.parquet")
    yield "resumed/metrics", scenarios.read_metrics("runs/ranker")


def main():
    if FIXTURES.is_relative_to(Path(torchrec_ext.__file__).resolve().parents[1]):
        raise SystemExit("torchrec_ext is this checkout's; set PYTHONPATH to a copy of aab8df0")
    print(f"Generating with {torchrec_ext.__file__} and {torchrec.__file__}")
    torch.manual_seed(0)
    simulate_log(random.Random(0))
    simulate_module_inputs(random.Random(0))
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
        expected = dict([*write_state_dicts(), *write_plans()])
        run_ranks(write_checkpoint, 2)
        write_runs()
        write_archives()
        write_json("expected.json", expected | dict(compute_results()))


if __name__ == "__main__":
    main()
