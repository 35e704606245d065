"""Writes measured rows into the tables of ``docs/performance.md``."""

import re
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.harness import ROOT

PAGE = ROOT / "docs/performance.md"


def describe_machine() -> str:
    if torch.cuda.is_available():
        hardware = f"one {torch.cuda.get_device_name()}"
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = f"{torch.get_num_threads()} cores of {model[1] if model else 'a CPU'}"
    return f"{hardware}, with PyTorch {version('torch')} and TorchRec {version('torchrec')}"


def update_tables(page: str, device_type: str, rows: list[dict], machine: str) -> str:
    """Replaces the figures of ``rows`` between the page's comments for ``device_type``."""

    def update_section(section: re.Match) -> str:
        text = re.sub(r"Measured on .*", lambda _: f"Measured on {machine}.", section[0])
        for row in rows:
            costs = (
                f"{_format_number(row[key])} {row['unit']}".strip() for key in ("ours", "baseline")
            )
            figures = f"{' | '.join(costs)} | {_format_number(row['ratio'])}× |"
            text = re.sub(rf"(?m)^(\| `{row['name']}` \| [^|]* \| ).*", rf"\g<1>{figures}", text)
        return text

    return re.sub(rf"(?s)<!-- {device_type} -->.*?<!-- /{device_type} -->", update_section, page)


def replace_section(name: str, table: str) -> None:
    """Writes ``table`` between the page's comments for ``name``."""
    before, _, after = re.split(f"<!-- /?{name} -->", PAGE.read_text())
    section = f"Measured on {describe_machine()}.\n\n{table}"
    PAGE.write_text(f"{before}<!-- {name} -->\n{section}\n<!-- /{name} -->{after}")


def _format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"
