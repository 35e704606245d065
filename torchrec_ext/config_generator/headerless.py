"""Names the columns of a text file that has no header, as Criteo's logs have none."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import pyarrow as pa

from torchrec_ext.data.parsing import NUMBER_PATTERN, to_text
from torchrec_ext.data.reader import Reader, find_column
from torchrec_ext.errors import UserError

_NUMBER = re.compile(NUMBER_PATTERN)


def name_columns(reader: Reader, labels: Sequence[str], roles: Iterable[str]) -> list[str] | None:
    """Returns a name for each column if the first line is a row of data, and otherwise ``None``.

    They are those of `resolve_column`. A label with another name is given to the only 0/1 column.
    """
    rows = [to_text(pa.array(row, pa.string())).to_pylist() for row in reader.get_first_rows()]
    rows = [row for row in rows if any(row)]
    if reader.source.columns or len(rows) < 2 or not _starts_with_data(rows):
        return None
    if any(find_column(name, rows[0]) for name in (*labels, *roles) if not name.isdecimal()):
        return None
    names = [resolve_column(str(number + 1)) for number in range(len(rows[0]))]
    if not (unknown := [label for label in labels if resolve_column(label) not in names]):
        return names
    columns = zip_longest(*rows)
    binary = [index for index, values in enumerate(columns) if {*values} == {"0", "1"}]
    if len(labels) > 1 or len(binary) != 1 or unknown[0].isdecimal():
        raise UserError(
            f"{reader.files[0]} has no header, so --label {unknown[0]} names no column, and "
            f"{len(binary)} column(s) hold only 0 and 1 in the first rows. Give the label's column "
            f"by its number, from 1 to {len(names)}, or the names as data.events.columns."
        )
    names[binary[0]] = labels[0]
    return names


def resolve_column(argument: str) -> str:
    """Returns the name of the column with a number such as ``"1"``. Any other name is unchanged."""
    return f"column_{argument}" if argument.isdecimal() else argument


def _starts_with_data(rows: list[list[str]]) -> bool:
    """Returns whether the first line has numbers above most columns of numbers."""
    first, *others = rows
    # A data frame whose columns have no names is written with their indices as a header.
    if len(first) != len(others[0]) or [*filter(None, first)] in (
        [str(index) for index in range(count)] for count in (len(first), len(first) - 1)
    ):
        return False
    names = [
        name
        for name, values in zip(first, zip_longest(*others), strict=False)
        if name and any(values) and all(_NUMBER.fullmatch(value) for value in values if value)
    ]
    return 2 * sum(bool(_NUMBER.fullmatch(name)) for name in names) >= len(names) > 0
