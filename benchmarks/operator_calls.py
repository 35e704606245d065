"""Counts a training step's operator calls, and on a GPU its kernel launches and kernel time."""

import argparse

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import model_rows
from benchmarks.harness import Step, print_table

STEP_COUNT = 8


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that compute, as opposed to those that return a view."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


def profile_step(step: Step, device: torch.device) -> list[str]:
    step()
    with OperatorCounter() as counter:
        step()
    if device.type != "cuda":
        return [str(counter.count)]
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(STEP_COUNT):
            step()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.key_averages() if event.device_time_total]
    launches = sum(event.count for event in kernels) / STEP_COUNT
    milliseconds = sum(event.device_time_total for event in kernels) / STEP_COUNT / 1000
    return [str(counter.count), f"{launches:.0f}", f"{milliseconds:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["twin-10k", "bst-50", "dmt", "autoint"])
    device, rows = model_rows.start_single_rank(), []
    for name in parser.parse_args().rows:
        workload = model_rows.get_workload(name, device)
        arguments = (
            workload,
            [workload.draw_batch() for _ in range(2)],
            name != model_rows.SCORING_ROW,
        )
        ours = profile_step(model_rows.make_our_step(*arguments), device)
        baseline = profile_step(model_rows.make_baseline_step(*arguments), device)
        rows.append([name, *map(" / ".join, zip(ours, baseline, strict=True))])
    header = ["Ours / eager baseline", "Operator calls", "Kernel launches", "Kernel time, ms"]
    print_table(header[: len(rows[0])], *rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
