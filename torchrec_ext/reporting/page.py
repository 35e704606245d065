"""The elements of a report, and their rendering as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from torchrec_ext.artifacts import write_text


@dataclass(frozen=True)
class Chart:
    """A figure. ``svg`` is inserted unescaped, so any name belongs in the ``caption``."""

    caption: str
    svg: str


@dataclass(frozen=True)
class ShadedValue:
    """A number, shaded with an ``intensity`` from 0 to 1."""

    value: float
    intensity: float


@dataclass(frozen=True)
class Highlighted:
    """Text with a highlighted background."""

    text: str


@dataclass(frozen=True)
class ReportTable:
    """Rows of text and numbers. A `ShadedValue` is a bar or, in a ``heat_map``, a square."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | int | float | ShadedValue | Highlighted | None]]
    heat_map: bool = False


@dataclass(frozen=True)
class Section:
    """A heading, a short description, and its charts and tables."""

    title: str
    text: str
    parts: Sequence[Chart | ReportTable]


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Writes a self-contained HTML file, omitting empty sections."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    nonempty = [section for section in sections if section.parts]
    write_text(
        path,
        templates.get_template("page.html").render(title=title, sections=nonempty),
        overwrite=True,
    )
