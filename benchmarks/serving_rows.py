"""Raw requests through `Scorer`, against FuxiCTR's whole TWIN model and the HTTP server."""

import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.harness import Result, Step, compare, measure_milliseconds
from benchmarks.twin_work import HEADS, ITEMS, TOP_K, WIDTH, Work, import_fuxictr_twin
from torchrec_ext import Scorer
from torchrec_ext.config.run import Config
from torchrec_ext.data.prepare import prepare
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.serving.export_files import write_export

WORK = Work(length=10_000, requests=1, candidates=500)
USERS, RECENT, HIDDEN = 1000, 50, [256, 128]
CLIENTS, ROUNDS, ROUND_SECONDS = 8, 5, 3


def build_scorer(directory: Path) -> Scorer:
    """Exports random weights for a log whose training split holds every item."""
    rows = np.arange(ITEMS * 5 // 4 + 10)
    log = {"user": rows % USERS, "item": rows % ITEMS, "time": rows, "click": rows % 2}
    pq.write_table(pa.table(log), directory / "events.parquet")
    data = {
        **{"root": directory, "cache": directory, "events": "events.parquet"},
        **{"user": "user", "item": "item", "time": "time", "tasks": {"click": "click"}},
        "features": {"dim": WIDTH, "user": {"user": {}}, "item": {"item": {}}},
        "histories": {"history": {}},
    }
    interests = {
        "twin": {"kind": "twin", "heads": HEADS, "top_k": TOP_K},
        "recent": {"kind": "recent", "heads": HEADS, "length": RECENT},
    }
    config = Config(data=data, model={"interests": interests, "mlp": {"hidden": HIDDEN}})
    store = prepare(config.data)
    ranker = Ranker(config, store.schema, torch.device("cpu"))
    for parameter in ranker.parameters():
        torch.nn.init.normal_(parameter, std=WIDTH**-0.5)
    state = ranker.state_dict()
    write_export(
        directory / "export", config, store, lambda name, *span: state[name][slice(*span)], 32
    )
    return Scorer.load(directory / "export")


def build_requests(work: Work) -> list[dict]:
    """The arguments of `Scorer.score`, with NumPy arrays, which are its fastest input."""
    times = np.arange(work.length)
    return [
        {
            "user": 7,
            "history": {"item": history.numpy(), "time": times},
            "candidates": targets.numpy(),
            "time": work.length,
        }
        for history, _, targets in work.batches(64)
    ]


def build_scorer_step(scorer: Scorer, work: Work = WORK) -> Step:
    requests = itertools.cycle(build_requests(work))
    return lambda: scorer.score(**next(requests))


def build_fuxictr_step(directory: Path, batch_size: int) -> Step:
    """FuxiCTR gets precomputed row indices, so its time includes no feature code."""
    twin = import_fuxictr_twin().TWIN
    from fuxictr.features import FeatureMap

    features = FeatureMap("benchmark", str(directory))
    for name, rows in ("user", USERS), ("item", ITEMS):
        features.features[name] = {"type": "categorical", "source": name, "vocab_size": rows}
    features.default_emb_dim = WIDTH
    model = twin(
        features,
        **{"dnn_hidden_units": HIDDEN, "embedding_dim": WIDTH, "attention_dim": WIDTH},
        **{"num_heads": HEADS, "topk": TOP_K, "short_seq_len": RECENT + 1},
        **{"optimizer": "adam", "loss": "binary_crossentropy", "metrics": ["AUC"]},
        **{"verbose": 0, "model_root": str(directory)},
    ).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=WIDTH**-0.5)
    ((history, _, targets),) = WORK.batches(1)
    items = torch.cat([history.expand(len(targets), -1), targets[:, None]], dim=1)
    user, mask = {"user": torch.full((batch_size,), 7)}, torch.ones(batch_size, WORK.length)
    batches = [(user, {"item": part.flatten()}, mask) for part in items.split(batch_size)]
    return torch.no_grad()(lambda: [model(batch) for batch in batches])


def measure_score_request(baseline_batch_size: int) -> Result:
    with TemporaryDirectory() as name:
        directory = Path(name)
        return compare(
            build_scorer_step(build_scorer(directory)),
            build_fuxictr_step(directory, baseline_batch_size),
        )


@contextmanager
def run_server_process(export: Path) -> Iterator[tuple[int, int]]:
    """Runs ``torchrec-ext serve`` with its default options, and yields its port and process ID."""
    command = [sys.executable, "-m", "torchrec_ext", "serve", str(export), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if line.startswith("Serving"):
                    break
                print(line, end="", file=sys.stderr)
            else:
                raise RuntimeError("The server didn't start.")
            Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield int(line.rpartition(":")[2]), process.pid
        finally:
            process.terminate()
            process.wait()


def measure_http_milliseconds(port: int, bodies: list[bytes]) -> float:
    """The inverse of the throughput. Each client keeps one request in progress."""
    start = time.perf_counter()

    def send_requests(client: int) -> int:
        request_count = 0
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            for body in itertools.cycle(bodies[client::CLIENTS]):
                connection.request("POST", "/score", body, {"Content-Type": "application/json"})
                result = json.load(connection.getresponse())
                assert len(result.get("combined", ())) == WORK.candidates, result
                request_count += 1
                if time.perf_counter() - start > ROUND_SECONDS:
                    break
        return request_count

    with ThreadPoolExecutor(CLIENTS) as pool:
        request_count = sum(pool.map(send_requests, range(CLIENTS)))
    return 1000 * (time.perf_counter() - start) / request_count


def measure_serve(work: Work) -> Result:
    """The clients share the server's cores. They send prepared JSON, and parse each response."""
    bodies = [json.dumps(r, default=np.ndarray.tolist).encode() for r in build_requests(work)]
    with TemporaryDirectory() as name:
        step = build_scorer_step(build_scorer(Path(name)), work)
        with run_server_process(Path(name) / "export") as (port, _):
            rounds = [
                (measure_http_milliseconds(port, bodies), measure_milliseconds(step, ROUND_SECONDS))
                for _ in range(1 + ROUNDS)
            ]
    # The first round is a warm-up.
    return Result(*map(statistics.median, zip(*rounds[1:], strict=True)))


ROWS = {
    "serve": partial(measure_serve, WORK),
    # With a short history the model is cheap, so HTTP is a larger fraction of the time.
    "serve-short": partial(measure_serve, replace(WORK, length=100)),
    "score-request": partial(measure_score_request, WORK.candidates),
    # FuxiCTR's best case on CPU: with one candidate at a time, its tensors stay in cache.
    "score-request-looped": partial(measure_score_request, 1),
}
