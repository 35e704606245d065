"""Measures the tables of docs/results.md, and prints them. Finished measurements are reused."""

import argparse
import io
import json
import multiprocessing
import re
import statistics
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.accuracy_tables import TABLES, Row, Values, Workspace, to_file_name
from benchmarks.harness import ROOT, print_table, use_peers
from torchrec_ext.artifacts import write_text

PAGE = ROOT / "docs/results.md"


def measure_row(workspace: Workspace, table: str, row: Row, seed: int) -> Values:
    """Returns one seed's values, from one CPU thread and any GPU."""
    path = workspace.out / "values" / f"{to_file_name(table, *row.labels, str(seed))}.json"
    if not path.exists():
        torch.set_num_threads(1)
        with redirect_stdout(sys.stderr):
            write_text(path, json.dumps(row.measure(workspace, seed)))
    return json.loads(path.read_text())


def format_mean_and_deviation(values: Values) -> str:
    """Returns the mean and the standard deviation over seeds."""
    if None in values:
        return "–"
    deviation = f" ± {statistics.stdev(values):.4f}" if len(set(values)) > 1 else ""
    return f"{statistics.fmean(values):.4f}{deviation}".replace("0.", ".")


def measure_table(
    workspace: Workspace, name: str, executor: Executor, seed_count: int | None
) -> str:
    """Returns the table in Markdown. ``seed_count`` overrides that of every row."""
    header, rows = TABLES[name]
    rows = [row._replace(seed_count=seed_count or row.seed_count) for row in rows]
    # Every seed is submitted before any result is awaited.
    by_row = [
        executor.map(partial(measure_row, workspace, name, row), range(row.seed_count))
        for row in rows
    ]
    lines = []
    for row, by_seed in zip(rows, by_row, strict=True):
        cells = map(format_mean_and_deviation, zip(*by_seed, strict=True))
        lines.append([*row.labels, *cells, str(row.seed_count)])
    with redirect_stdout(io.StringIO()) as table:
        print_table([*header, "Seeds"], *lines)
    return table.getvalue()


def replace_table(page: str, name: str, table: str) -> str:
    """Replaces the text between the page's comments for ``name``."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    return re.sub(f"(?s){start}.*?{end}", lambda _: f"{start}\n{table}{end}", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="by default, all")
    parser.add_argument("--data", type=Path, help="holds ml-1m and kuairand-pure; else downloaded")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="for the runs")
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent runs")
    parser.add_argument("--seeds", type=int, help="for each row; by default, as in the docs")
    parser.add_argument("--write-docs", action="store_true", help="update docs/results.md")
    options = parser.parse_args()
    if options.seeds is not None and options.seeds < 1:
        parser.error(f"--seeds must be at least 1; got {options.seeds}")
    workspace = Workspace(options.out.absolute(), options.data and options.data.absolute())
    use_peers()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context) as pool:
        for name in options.tables or TABLES:
            table = measure_table(workspace, name, pool, options.seeds)
            print(f"\n{name}\n\n{table}", end="", flush=True)
            if options.write_docs:
                PAGE.write_text(replace_table(PAGE.read_text(), name, table))


if __name__ == "__main__":
    main()
