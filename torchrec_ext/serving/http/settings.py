"""The server's options. The command line imports their defaults, so this imports no library."""

import re
from dataclasses import dataclass

from torchrec_ext.errors import UserError

_MAX_RELOAD_INTERVAL = 86_400


@dataclass(frozen=True)
class ServerSettings:
    """The options of ``torchrec-ext serve``.

    Attributes:
        allowed_hosts: The ``Host`` headers to accept, besides those of loopback. If there are
            none, a server that isn't bound to loopback accepts any.
        reload_interval: The seconds between checks for a new export, or 0 for none.
        max_pending_requests: The number of requests that may wait to be scored.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    allowed_hosts: tuple[str, ...] = ()
    device: str = "cpu"
    max_body_mb: int = 16
    max_candidates: int = 10_000
    reload_interval: float = 2.0
    max_pending_requests: int = 256

    def __post_init__(self) -> None:
        if not self.host:
            raise UserError("--host is empty. To bind every interface, pass --host 0.0.0.0.")
        for name in self.allowed_hosts:
            if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|\[[\da-fA-F:.]+\]", name):
                raise UserError(f"--allowed-host must be a host name with no port; got {name!r}.")
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", self.device):
            raise UserError(f"--device must be cpu, cuda or cuda:N; got {self.device!r}.")
        if not 0 <= self.reload_interval <= _MAX_RELOAD_INTERVAL:
            raise UserError(
                f"--reload-interval must be from 0 to {_MAX_RELOAD_INTERVAL:,} seconds; "
                f"got {self.reload_interval}."
            )

    @property
    def max_body_bytes(self) -> int:
        """``max_body_mb`` in bytes."""
        return self.max_body_mb * 2**20
