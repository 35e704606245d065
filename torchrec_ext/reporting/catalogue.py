"""An implicit-feedback run's catalogue metrics, as text for both the console and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

HEADER = ["metric", "model", "popularity"]


def iterate_catalogue_tables(
    splits: Mapping[str, Mapping[str, Mapping[str, Any]]],
) -> Iterator[tuple[str, list[list[str]]]]:
    """Yields a caption that states the protocol, and rows under `HEADER`, for each ranked split."""
    for split in ("validation", "test", "input"):
        for metrics in splits.get(split, {}).values():
            if result := metrics.get("catalogue"):
                model, popularity = result["model"], result["popularity"]
                rows = [[name, f"{model[name]:.4f}", f"{popularity[name]:.4f}"] for name in model]
                yield _format_caption(split, result), rows


def _format_caption(split: str, result: Mapping[str, Any]) -> str:
    items = f"all {result['items']:,} items"
    if result["ranked_items"] < result["items"]:
        items = f"the {result['ranked_items']:,} most popular of {result['items']:,} items"
    seen = "without" if result["exclude_seen"] else "including"
    return f"Ranking {items} for {result['rows']:,} {split} rows, {seen} the user's earlier items"
