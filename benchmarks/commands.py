"""Times each command of the daily cycle in a new process, on simulated logs of three sizes."""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.docs_tables import replace_section
from benchmarks.harness import format_table
from benchmarks.serving_rows import run_server_process
from torchrec_ext.data.database import connect

ROW_COUNTS = 2_000, 30_000, 300_000
START, DAY = 1_700_006_400, 86_400
ROWS_PER_REQUEST, REQUEST_LENGTH = 500, 100

# A user has 150 events, and items have skewed popularity. Each tenth of the rows is a day.
LOG_QUERY = f"""
    SELECT hash(i, 0) % ($rows // 150) AS user_id,
           floor($rows // 25 * (hash(i, 1) / 2 ^ 64) ^ 3)::BIGINT AS item_id,
           {START} + i * 10 * {DAY} // $rows AS time,
           (hash(i, 3) % 8 < 1 + 3 * (item_id % 3 = user_id % 3)::INT)::INT AS click,
           hash(i, 4) % 60000 / 1000 AS watch_seconds,
           ['web', 'phone', 'tv'][1 + (hash(i, 5) % 3)::INT] AS device
    FROM range($start, $stop) AS rows(i)
"""
ITEM_QUERY = """
    SELECT i AS item_id, 'topic' || hash(i, 1) % 300 AS topic, hash(i, 2) % 10000 / 100 AS price
    FROM range($rows // 25) AS rows(i)
"""
ROLES = "--user user_id --item item_id --time time --items items.csv --context device"

# ru_maxrss would include the memory of the process that spawned this one.
RECORD_STATUS = """
import atexit, pathlib
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: pathlib.Path("status.txt").write_text(status.read_text()))
"""
RUN_CLI = "from torchrec_ext.cli import main; main()"
PREPARE = """
from pathlib import Path
from torchrec_ext.config.loading import load_config
from torchrec_ext.data.prepare import prepare
prepare(load_config(Path("config.yaml"), ["data.cache=unused-cache"]).data)
"""
SCORE = """
import json
from torchrec_ext import Scorer
scorer = Scorer.load("export")
for line in open("requests.jsonl"):
    scorer.score(**json.loads(line))
"""


def simulate_inputs(row_count: int) -> None:
    """Writes ten days of events, an eleventh day, the items, and requests."""
    database, rows = connect(), {"rows": row_count}
    for name, start, stop in ("log", 0, row_count), ("log-new", row_count, row_count * 11 // 10):
        parameters = rows | {"start": start, "stop": stop}
        database.sql(LOG_QUERY, params=parameters).write_csv(f"{name}.csv")
    database.sql(ITEM_QUERY, params=rows).write_csv("items.csv")
    generator = np.random.default_rng(0)
    with Path("requests.jsonl").open("w") as file:
        for _ in range(max(row_count // ROWS_PER_REQUEST, 1)):
            items, candidates = generator.integers(row_count // 25, size=(2, REQUEST_LENGTH))
            history = {"item_id": items, "time": START + 1000 * np.arange(REQUEST_LENGTH)}
            history |= {"click": items % 2, "watch_seconds": items % 60, "device": "web"}
            request = {"user": 1, "history": history, "candidates": candidates}
            request |= {"time": START + 12 * DAY, "context": {"device": "web"}}
            print(json.dumps(request, default=np.ndarray.tolist), file=file)


def run_python(code: str, arguments: str = "") -> str:
    """Returns the process's last ``/proc`` status."""
    command = [sys.executable, "-c", RECORD_STATUS + code, *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{arguments or code} failed:\n{result.stderr}")
    return Path("status.txt").read_text()


def run_server() -> str:
    """Sends the requests one at a time, and returns the server's ``/proc`` status."""
    with (
        run_server_process(Path("export")) as (port, process_id),
        closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection,
    ):
        for body in Path("requests.jsonl").read_text().splitlines():
            connection.request("POST", "/score", body, {"Content-Type": "application/json"})
            result = json.load(connection.getresponse())
            assert len(result.get("combined", ())) == REQUEST_LENGTH, result
        return Path(f"/proc/{process_id}/status").read_text()


def list_commands(is_implicit: bool) -> dict[str, Callable[[], str]]:
    """Each command needs the outputs of those before it."""
    cli, label = partial(partial, run_python, RUN_CLI), "" if is_implicit else "--label click"
    train = "train config.yaml train.epochs=1"
    return {
        "`init`": cli(f"init log.csv {ROLES} {label} --out config.yaml"),
        "Preparing the data": partial(run_python, PREPARE),
        "`train`": cli(f"{train} --out parent"),
        "`evaluate --input`": cli("evaluate parent --input log-new.csv"),
        "`train --init-from`": cli(f"{train} --out child --init-from parent data.events=log*.csv"),
        "`compare`": cli("compare parent child"),
        "`export`": cli("export child --out export"),
        "`predict`": cli("predict child --input log-new.csv --output scores.parquet"),
        "`Scorer`": partial(run_python, SCORE),
        "`serve`": run_server,
    }


def measure_commands(
    row_count: int, is_implicit: bool, clock: Callable[[], float]
) -> Iterator[str]:
    """Yields each command's time and peak memory, as text."""
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ["XDG_CACHE_HOME"] = directory
        simulate_inputs(row_count)
        for name, command in list_commands(is_implicit).items():
            start = clock()
            kibibytes = int(re.search(r"VmHWM:\s*(\d+)", command())[1])
            cost = f"{clock() - start:.1f} s, {kibibytes / 1024:,.0f} MiB"
            print(f"{row_count:9,} rows  {name:22} {cost}", file=sys.stderr)
            yield cost


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROW_COUNTS, help="the logs' sizes")
    parser.add_argument("--implicit", action="store_true", help="omit the label")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that isn't idle")
    parser.add_argument("--write-docs", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if options.write_docs and (options.implicit or options.cpu_time):
        parser.error("the docs have the wall times of a log with labels")
    clock = get_child_cpu_seconds if options.cpu_time else time.perf_counter
    columns = [list(measure_commands(count, options.implicit, clock)) for count in options.rows]
    header = ["Command", *(f"{count:,} rows" for count in options.rows)]
    rows = zip(list_commands(options.implicit), *columns, strict=True)
    print(table := format_table(header, *rows))
    if options.write_docs:
        replace_section("commands", table)


if __name__ == "__main__":
    main()
