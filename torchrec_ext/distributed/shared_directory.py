"""Whether a path is the same directory on every rank."""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from torchrec_ext.distributed.ranks import Ranks


def find_ranks_without_access(directory: Path, ranks: Ranks) -> list[int]:
    """Returns the ranks that can't write to rank 0's ``directory``. Every rank calls it."""

    def create_probe() -> str:
        name = f".probe-{uuid.uuid4().hex}"
        with suppress(OSError):  # Then no rank can write to it.
            (directory / name).mkdir(parents=True)
        return name

    def write_to_probe() -> bool:
        try:
            (probe / str(ranks.rank)).touch()
        except OSError:
            return False
        return True

    probe = directory / ranks.run_on_rank_zero(create_probe)
    has_access = ranks.run_and_gather(write_to_probe)
    ranks.run_on_rank_zero(lambda: shutil.rmtree(probe, ignore_errors=True))
    return [rank for rank in range(ranks.size) if not has_access[rank]]
