"""One value of a sweep, as a run whose folder holds other trials' models too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fl_naf.paths import RunPaths
from fl_naf.runs.folder import Run

if TYPE_CHECKING:
    from fl_naf.data import Corpus


@dataclass(frozen=True)
class Trial(Run):
    """Its `path` is that of its warm start. A model that is not shared has a tag in its name.

    Attributes
    ----------
    stand_ins
        Whether public units play the part of the protected ones.
    start_tag
        What tells its folder's models from those of the sweep's other warm starts, if it has any.
    """

    stand_ins: bool = True
    start_tag: str = ""

    @property
    def paths(self) -> RunPaths:
        paths = super().paths
        tags = [name.partition(" ")[2] for name in self.names("dp-fedavg")]
        paths.preconditioner = paths.preconditioner.with_stem(
            " ".join(["preconditioner", *filter(None, tags[:1])])
        )
        # Outside private/, it shows what was finished even if an older private/ is put back.
        outside = self.path.parents[2] / "curves" / self.path.name
        paths.curves = RunPaths(outside, self.number).curves
        return paths

    def corpus(self) -> Corpus:
        from fl_naf.data.stand_ins import StandIns

        return StandIns(super().corpus()) if self.stand_ins else super().corpus()

    def shown_name(self, name: str) -> str:
        """A name that no other model of the sweep has."""
        return f"{name} {self.start_tag}" if self.start_tag and " " not in name else name


def has_stand_ins(run: Run) -> bool:
    """Whether `run` trains on public units alone."""
    return isinstance(run, Trial) and run.stand_ins
