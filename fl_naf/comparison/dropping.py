"""Take back models that were asked for, as long as no round of them has been done."""

from collections.abc import Iterable, Sequence

from fl_naf import progress
from fl_naf.runs.folder import Run, TrainedModel, stored_curves
from fl_naf.training.store import Store


def must_stay(run: Run, model: TrainedModel) -> bool:
    """Whether some repeat has done a round of `model`."""
    return any(_stays_in(repeat, model) for repeat in run.repeats())


def repeats_after(runs: Sequence[Run], asked: int | None) -> int:
    """How many repeats `runs` have, once `asked` are asked for."""
    if asked is None:
        return runs[0].config.repeats
    each = (repeat for run in runs for repeat in run.repeats()[asked:])
    return max([asked, *(r.number for r in each if _is_begun(r))])


def drop(run: Run, models: Iterable[TrainedModel]) -> None:
    """Delete the empty checkpoints of `models`, none of which `must_stay`."""
    for model in models:
        progress.say(f"Dropping {model.name}, which was not trained")
        for repeat in run.repeats():
            repeat.paths.checkpoint(model.name).unlink(missing_ok=True)


def _is_begun(repeat: Run) -> bool:
    return any(_stays_in(repeat, model) for model in repeat.models if model.method != "public")


def _stays_in(repeat: Run, model: TrainedModel) -> bool:
    if model.name in stored_curves(repeat) or repeat.paths.model(model.name).exists():
        return True
    checkpoint = Store(repeat.paths.training).load_checkpoint(model.name)
    return bool(checkpoint and checkpoint[1]["completed"])
