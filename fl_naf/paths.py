"""Where everything lies in a run folder. A strategy's `folder` is laid out the same way."""

from pathlib import Path


class RunPaths:
    """The files of the run in `folder`. Those under `private` hold data and secrets.

    A later `repeat` is trained in a strategy's folder inside `private`, and has its scores outside.
    """

    def __init__(self, folder: Path, repeat: int = 1) -> None:
        self.folder, self.private = folder, folder / "private"
        own = Path("repeats", str(repeat)) if repeat > 1 else Path()
        self.run = folder / "run.json"
        self.sweep = folder / "sweep.json"
        self.vocabulary = folder / "vocabulary.json"
        self.curves = folder / own / "curves.json"
        self.results = folder / own / "results.json"
        self.live_curves = folder / "curves.csv"
        self.tensorboard = folder / "tensorboard"
        self.report = folder / "report.html"
        self.latex_details = folder / "details.tex"
        self.figures = folder / "figures"
        self.source = self.private / "source.json"
        self.corpus = self.private / "corpus"

        self.training = training = self.private / own if repeat > 1 else folder
        self.notice = training / "models" / "README.txt"
        private = training / "private"
        self.warm_start = private / "warm-start"  # A strategy's folder of its own.
        self.preconditioner = private / "preconditioner.safetensors"
        self.checkpoints = private / "checkpoints"
        self.roster = private / "roster.json"
        self.round_log = private / "rounds.jsonl"

    def model(self, name: str) -> Path:
        """A finished model."""
        return self.notice.with_name(f"{name}.safetensors")

    def checkpoint(self, name: str) -> Path:
        """A model's newest committed round."""
        return self.checkpoints / f"{name}.safetensors"

    def noise(self, name: str) -> Path:
        """The folder of what a model's correlated noise must remember, until its last round."""
        return self.checkpoints.with_name("noise") / name

    def table(self, suffix: str) -> Path:
        """The table, in the format that has this suffix."""
        return self.folder / f"table.{suffix}"
