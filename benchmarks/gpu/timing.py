"""The benchmark's two tables."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu.layers import LAYERS, make_training_step
from benchmarks.gpu.workloads import HEAD_DIM, HEADS, draw_heavy_tailed_lengths, draw_search_inputs
from torchrec_ext.ops.search import search

ITEMS = 1_000_000


def measure_milliseconds(step: Callable[[], object], device: torch.device, tiny: bool) -> float:
    """The wall time of a call among others queued back to back. The median of five rounds."""
    synchronize = torch.get_device_module(device).synchronize

    def measure_mean(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        return 1000 * (time.perf_counter() - start) / calls

    if tiny:
        return measure_mean(1)
    measure_mean(3)
    return statistics.median(measure_mean(10) for _ in range(5))


def print_row(name: str, *values: str | float) -> None:
    print(f"{name:<36}", *(f"{c:>11}" if isinstance(c, str) else f"{c:>11.3f}" for c in values))


def time_search(device: torch.device, tiny: bool) -> None:
    source = torch.zeros(1 << (20 if tiny else 30), dtype=torch.uint8, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    copy_rate = 2 * source.nbytes / measure_milliseconds(copy, device, tiny) / 1e6
    print(f"\nCopy bandwidth, read plus written: {copy_rate:.0f} GB/s.")
    print("Search of simulated FP16 keys.")
    print_row("requests x candidates, length", "torch ms", "triton ms", "keys GB/s", "of copy")

    torch.manual_seed(0)
    workloads = {
        "2048 x 1, 10,000": ([10_000] * 2048, 1, 4),
        # Popular keys stay in the L2 cache, so only this row is limited by memory bandwidth.
        "2048 x 1, 10,000, no popular items": ([10_000] * 2048, 1, 1),
        "4096 x 1, 1,000": ([1000] * 4096, 1, 4),
        "2048 x 1, heavy-tailed": (draw_heavy_tailed_lengths(2048, 2000, 100_000), 1, 4),
        "64 x 1, 10,000": ([10_000] * 64, 1, 4),
        "64 x 8, 10,000": ([10_000] * 64, 8, 4),
        "1 x 500, 10,000": ([10_000], 500, 4),
        "1 x 500, 100,000": ([100_000], 500, 4),
    }
    if tiny:
        workloads = {"2 x 1, 150": ([150] * 2, 1, 4)}
    for name, (lengths, candidates, skew) in workloads.items():
        counts, items = [candidates] * len(lengths), 1000 if tiny else ITEMS
        inputs = draw_search_inputs(lengths, counts, device, items=items, skew=skew)
        chunked, fused = (
            measure_milliseconds(partial(search, **inputs, backend=backend), device, tiny)
            for backend in ("torch", "triton")
        )
        rate = sum(lengths) * HEADS * HEAD_DIM * inputs["keys"].element_size() / fused / 1e6
        print_row(name, chunked, fused, rate, rate / copy_rate)


def time_layers(device: torch.device, tiny: bool) -> None:
    rows = 4 if tiny else 4096
    print(f"\nDense layers, forward and backward, {rows} rows.")
    print_row("layer", "float32 ms", "bfloat16 ms")
    for name in LAYERS:
        steps = (
            make_training_step(name, rows, device, autocast=dtype)
            for dtype in (None, torch.bfloat16)
        )
        print_row(name, *(measure_milliseconds(step, device, tiny) for step in steps))
