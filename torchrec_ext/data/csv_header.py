"""Infers a delimited text file's separator, title rows and column names from its first lines."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

# Concatenated files keep their byte order marks, after which a quote is part of the field.
NAME_PADDING = '\ufeff" \t'
NUMERIC_FIELD = re.compile(r"[^\s\d]*\d\S*( \d\S*)?")

_MIN_EVENT_FIELD_COUNT = 3
_SEPARATORS = ",\t;|"


def choose_separator(lines: list[str]) -> str:
    """Returns the separator that is in the most lines, and then the most regular one."""

    def get_score(separator: str) -> tuple[int, int, int]:
        counts = Counter(line.count(separator) for line in lines if separator in line)
        count, frequency = max(counts.most_common(1), default=(0, 0))
        return counts.total(), frequency, count

    return max(_SEPARATORS, key=get_score)


def count_fields(row: Sequence[str]) -> int:
    """Returns the number of fields up to the last one that isn't blank."""
    return next((count for count in range(len(row), 0, -1) if row[count - 1].strip()), 0)


def count_title_rows(rows: list[list[str]]) -> int:
    """Returns the number of leading rows that fill at most half of the table's width."""
    counts = [count_fields(row) for row in rows]
    if not any(counts):
        return 0
    width = statistics.median_high(count for count in counts if count)
    header_index = next(index for index, count in enumerate(counts) if count > width // 2)
    names = set(normalize_names(rows[header_index])) - {""}
    # Narrow rows may be a table from before columns were added. It starts with its own header.
    for index, row in enumerate(rows[:header_index]):
        has_number = any(NUMERIC_FIELD.fullmatch(field.strip()) for field in row)
        if has_number and counts[index] >= _MIN_EVENT_FIELD_COUNT:
            return counts.index(counts[index])
        if not has_number and counts[index] > 1 and names.intersection(normalize_names(row)):
            return index
        if row[0] and row[0] == rows[header_index][0]:
            return index
    return header_index


def normalize_names(row: Iterable[str]) -> list[str]:
    """Returns the names without letter case and `NAME_PADDING`."""
    return [name.strip(NAME_PADDING).casefold() for name in row]


def make_unique_names(header: Sequence[str]) -> list[str]:
    """Names each blank entry by its index, and appends a number to each repeated name."""
    names: dict[str, str] = {}
    for index, name in enumerate(header):
        unique = stem = name or f"column{index:0{len(str(len(header) - 1))}}"
        suffix = 0
        while unique.casefold() in names:
            unique = f"{stem}_{(suffix := suffix + 1)}"
        names[unique.casefold()] = unique
    return list(names.values())


def is_unnamed(name: str) -> bool:
    """Whether the name is the one that `CsvFile` or pandas gives to a column without a name."""
    return bool(re.fullmatch(r"column\d+|Unnamed: \d+(\.\d+)?|__index_level_\d+__", name))
