"""Measures our parts beside their peers. Run it on an otherwise idle machine."""

import argparse
import contextlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import (
    cluster_rows,
    docs_tables,
    model_rows,
    prepare_rows,
    serving_rows,
    training_rows,
    twin_rows,
)
from benchmarks.harness import Result

CPU_ROWS = model_rows.ROWS | twin_rows.ROWS | cluster_rows.ROWS
CPU_ROWS |= prepare_rows.ROWS | serving_rows.ROWS
GPU_ROWS = model_rows.ROWS | model_rows.COMPILED_ROWS | training_rows.ROWS
ROWS = CPU_ROWS | GPU_ROWS
LINE = "{name:32} ours {ours:9.2f} {unit:2}   baseline {baseline:9.2f} {unit:2}   {ratio:7.2f}x"


def measure_row(name: str) -> Result:
    with contextlib.redirect_stdout(sys.stderr):
        return ROWS[name]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=ROWS, metavar="ROW")
    parser.add_argument("--json", action="store_true", help="print the rows as a JSON list")
    parser.add_argument("--write-docs", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    available = GPU_ROWS if has_gpu else CPU_ROWS
    rows = []
    for name in options.only or available:
        # A process for each row, so that none inherits another's heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(measure_row, name).result()
        rows.append({"name": name, **vars(result), "ratio": result.ratio})
        print(
            LINE.format_map(rows[-1]), file=sys.stderr if options.json else sys.stdout, flush=True
        )
    if options.write_docs:
        page, machine = docs_tables.PAGE.read_text(), docs_tables.describe_machine()
        device_type = "cuda" if has_gpu else "cpu"
        docs_tables.PAGE.write_text(docs_tables.update_tables(page, device_type, rows, machine))
    if options.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
