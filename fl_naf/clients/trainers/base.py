"""A host's round: each unit is trained and clipped apart, and can spoil only its own update."""

import math
from collections.abc import Callable, Iterable

import torch

from fl_naf import wire
from fl_naf.clients.local import Examples, Trainer

# Seeds the global generators for a unit, then returns its examples and its seed.
Loader = Callable[[str], tuple[Examples, int]]

# Longer updates count as diverged even when nothing is clipped, so a float32 sum cannot overflow.
_LONGEST_UPDATE = 1e30


class Host:
    """Adds units' clipped updates to the sum of a `trainer` that has begun, and keeps count."""

    def __init__(
        self, trainer: Trainer, load: Loader, clip_norm: float, device: torch.device
    ) -> None:
        self._trainer, self._load, self._clip_norm, self._device = trainer, load, clip_norm, device
        self.failed = self.unclipped = 0
        self.reason: str | None = None

    def train(self, units: Iterable[str]) -> None:
        """Train `units` one by one."""
        for unit in units:
            try:
                norm = self._trainer.train(*self._load(unit))
            except (Exception, SystemExit) as error:
                self._fail(unit, error)
                continue
            if factor := self._admit(unit, norm):
                self._trainer.add(factor)

    def _fail(self, unit: str, error: BaseException) -> None:
        if self._device.type == "cuda":
            # After a failed kernel no later unit can run. This raises then, and the host fails.
            torch.cuda.synchronize(self._device)
        self.failed += 1
        if self.reason is None:
            self.reason = f"unit {unit!r}: {ascii(error)[:500]}"

    def _admit(self, unit: str, norm: float) -> float:
        """Count an update of this `norm` and return its factor: 0 to keep it out of the sum."""
        if not math.isfinite(norm) or min(norm, self._clip_norm) > _LONGEST_UPDATE:
            self._fail(unit, FloatingPointError(f"training diverged to an update of norm {norm}"))
            return 0.0
        self.unclipped += norm <= self._clip_norm
        factor = wire.clip_factor(norm, self._clip_norm)
        # The rounding margin assumes 24 significant bits, which a subnormal float32 lacks.
        return factor if factor >= 2.0**-126 else 0.0
