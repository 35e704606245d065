"""Counters that are in the state dict, but stay on the host so that reading them is free."""

from typing import Any

import torch
from torch import Tensor, nn


class HostStateModule(nn.Module):
    """A module with counters that ``to`` doesn't move and DDP doesn't broadcast."""

    def __init__(self) -> None:
        super().__init__()
        self._host_counters: dict[str, Tensor] = {}

    def register_host_counter(self, key: str) -> Tensor:
        """Returns a new int64 scalar, which is stored under ``key``. Update it in place."""
        return self._host_counters.setdefault(key, torch.zeros((), dtype=torch.int64, device="cpu"))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in self._host_counters.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, _ = args
        counters = {prefix + key: counter for key, counter in self._host_counters.items()}
        for key, counter in counters.items():
            if key in state_dict:
                counter.copy_(state_dict[key])
            else:
                missing_keys.append(key)
        remaining = {key: value for key, value in state_dict.items() if key not in counters}
        super()._load_from_state_dict(remaining, prefix, *args)
