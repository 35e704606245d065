"""Runs a function on several real processes."""

import multiprocessing
import os
import pickle
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

# Ranks fork from a server that has paid for the imports once.
multiprocessing.set_forkserver_preload(["tests.preload"])


def run_ranks(function, world_size, *args, timeout=150, backend="gloo"):
    """Calls ``function(*args)`` on every rank, and returns the ranks' results."""
    with tempfile.TemporaryDirectory() as directory:
        ranks = torch.multiprocessing.start_processes(
            _rank_main,
            (world_size, backend, directory, pickle.dumps((function, args))),
            nprocs=world_size,
            join=False,
            # Importing TorchRec initializes CUDA, which a forked process can't use.
            start_method="spawn" if backend == "nccl" else "forkserver",
        )
        deadline = time.monotonic() + timeout
        try:
            while not ranks.join(timeout=1):
                assert time.monotonic() < deadline, f"{function.__name__} hung"
        finally:
            for process in ranks.processes:
                process.kill()
        return [pickle.loads(Path(directory, str(rank)).read_bytes()) for rank in range(world_size)]


def _rank_main(rank, world_size, backend, directory, call):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
    )
    if backend == "nccl":
        if torch.cuda.device_count() < world_size:
            # NCCL allows one rank per GPU and host, so ranks on one GPU act as separate hosts.
            os.environ.update(
                NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_num_threads(1)
    dist.init_process_group(
        backend, f"file://{directory}/store", timedelta(seconds=120), world_size, rank
    )
    function, args = pickle.loads(call)
    Path(directory, str(rank)).write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()
