"""Lists the data files that a path or a glob denotes, and reads what their paths say."""

import glob
import re
from pathlib import Path
from urllib.parse import unquote

from torchrec_ext.errors import UserError

_METADATA_SUFFIXES = (".crc", ".md", ".yaml", ".yml")
_METADATA_DIRECTORY = re.compile(
    r"_(temporary|te?mp|staging|logs|(spark_)?metadata|symlink_format_manifest)([-_.][^=]*)?"
)
_NULL_PARTITIONS = ("", "NULL", "__HIVE_DEFAULT_PARTITION__")


def list_files(root: Path, pattern: Path) -> list[Path]:
    """Returns the files that match ``pattern``, and those in the directories that match it."""
    path = root / pattern
    if path.is_file():
        return [path.absolute()]
    expression = glob.escape(str(path)) if path.is_dir() else Path(glob.escape(str(root))) / pattern
    matches = {
        Path(match)
        for suffix in ("", "/**/*")
        for match in glob.glob(f"{expression}{suffix}", recursive=True)  # noqa: PTH207
    }
    if logs := [match for match in matches if "_delta_log" in match.parts]:
        raise UserError(
            f"{min(logs)} belongs to a Delta table, whose directory also holds deleted rows; "
            "export the table's current version to Parquet"
        )
    files = [match for match in matches if match.is_file() and not _is_metadata(match, path)]
    # Spark writes an empty file for an empty partition.
    files = [file for file in files if file.stat().st_size] or files
    return sorted(file.absolute() for file in files)


def is_parquet(file: Path) -> bool:
    """Whether the file's name denotes Parquet."""
    return bool({".parquet", ".pq"} & {suffix.lower() for suffix in file.suffixes})


def parse_partitions(file: Path) -> dict[str, str | None]:
    """Returns the columns that the file's ``key=value`` directories supply."""
    pairs = (name.partition("=") for name in file.parent.parts)
    return {
        unquote(key): None if value in _NULL_PARTITIONS else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def _is_metadata(file: Path, pattern: Path) -> bool:
    """Whether a wildcard matched a writer's own file, such as ``_SUCCESS`` or ``_temporary/0``."""
    if file.suffix.lower() in _METADATA_SUFFIXES or (file.name[0] == "_" and not file.suffix):
        return True
    directories = set(file.parent.parts) - set(pattern.parts)
    return any(map(_METADATA_DIRECTORY.fullmatch, directories))
