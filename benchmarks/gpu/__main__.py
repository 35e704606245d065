"""Checks the kernels and dense layers on a GPU, and then times them."""

import argparse
import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch


class Options:
    """A pytest plugin that passes the command's options to the tests."""

    def __init__(self, device: torch.device, tiny: bool) -> None:
        self._device, self._tiny = device, tiny

    @pytest.fixture
    def device(self) -> torch.device:
        return self._device

    @pytest.fixture
    def tiny(self) -> bool:
        return self._tiny


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu uses Triton's interpreter"
    )
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try the command")
    arguments = parser.parse_args()
    device, tiny = torch.device(arguments.device), arguments.tiny
    if device.type == "cpu":
        if not tiny:
            parser.error("Triton's interpreter is too slow for the full sizes. Add --tiny.")
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. To try the command, add --device cpu --tiny.")

    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU, Triton's interpreter"
    print(f"Device: {card}. PyTorch {torch.__version__}, Triton {version('triton')}.")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    directory = Path(__file__).parent
    flags = [
        "-q",
        "--tb=short",
        "-c",
        os.devnull,
        f"--rootdir={directory}",
        "-p",
        "no:cacheprovider",
    ]
    failed = pytest.main([str(directory / "parity.py"), *flags], [Options(device, tiny)])

    # Imported late, because Triton reads TRITON_INTERPRET when anything first loads it.
    from benchmarks.gpu import timing

    timing.time_search(device, tiny)
    timing.time_layers(device, tiny)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
