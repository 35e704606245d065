"""The training loop's position and statistics."""

import statistics
from dataclasses import dataclass, field
from typing import Any


@dataclass
class TrainState:
    """The loop's state in a checkpoint, which stores the attributes by name.

    Attributes:
        position: The number of requests consumed in the current epoch.
        rows: The rows trained on in ``seconds``, for the throughput.
        loss_sum: The loss since the last validation, summed over ``loss_rows`` rows.
        hit_rates: For each search, (step, hit rate) pairs.
    """

    step: int = 0
    epoch: int = 0
    position: int = 0
    rows: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0
    loss_rows: int = 0
    validations: list[dict[str, Any]] = field(default_factory=list)
    hit_rates: dict[str, list[tuple[int, float]]] = field(default_factory=dict)

    @property
    def best_validation(self) -> dict[str, Any]:
        """The validation with the highest stopping metric, the earliest on a tie."""
        # An entry has "gauc" only if that is the run's stopping metric.
        return max(self.validations, key=lambda entry: entry.get("gauc", entry["auc"]))

    def should_stop_early(self, validation_count: int) -> bool:
        """Returns whether none of the last ``validation_count`` validations was the best."""
        latest = self.validations[-validation_count:]
        return len(self.validations) > validation_count and self.best_validation not in latest

    def compute_mean_hit_rates(self) -> dict[str, float]:
        """Returns each search's mean hit rate after the first tenth of the steps, or its last."""
        return {
            name: statistics.fmean(
                [r for step, r in rates if step > self.step / 10] or [rates[-1][1]]
            )
            for name, rates in self.hit_rates.items()
        }
