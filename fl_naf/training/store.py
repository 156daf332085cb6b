"""What a strategy keeps in its folder: checkpoints with their ledgers, the roster and models."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fl_naf import files
from fl_naf.accounting import Guarantee, PrivacyPlan
from fl_naf.accounting.plan import load_plan
from fl_naf.errors import InputError
from fl_naf.paths import RunPaths

FORMAT = 1

_NOTICE = """\
Only a model trained with DP-FedAvg may be published. The k of every other model here describes
text decoded from it, never its weights. Publishing several DP models adds up their epsilons.
The folder ../private holds data and secrets: never share it.

"""


@dataclass(frozen=True)
class Ledger:
    """What a DP model has spent: one charge under `plan` for each of its `releases`."""

    plan: PrivacyPlan
    releases: int

    def guarantee(self, group: int = 1) -> Guarantee:
        """The guarantee of all the releases together, for a work held by `group` units."""
        return self.plan.guarantee(group=group, rounds=self.releases)


def read_ledgers(folder: str | PathLike[str]) -> dict[str, Ledger]:
    """The ledger of each DP model in a strategy's `folder`, or in a run folder, by model name."""
    checkpoints = RunPaths(Path(folder)).checkpoints
    if not checkpoints.is_dir():
        raise InputError(f"{folder} holds no checkpoints, and so no ledger.")
    ledgers = {}
    for file in sorted(checkpoints.glob("*.safetensors")):
        if ledger := files.read_arrays(file, FORMAT)[1]["ledger"]:
            ledgers[file.stem] = Ledger(load_plan(ledger["plan"]), ledger["releases"])
    return ledgers


class Store:
    """A strategy's folder. Without one, nothing is written and nothing is found."""

    def __init__(self, folder: str | PathLike[str] | None) -> None:
        self.folder = None if folder is None else Path(folder)
        self._paths = self.folder and RunPaths(self.folder)
        self.private_log: list[dict[str, Any]] = []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of the folder."""
        if self.folder is None:
            yield
            return
        private = files.make_private(self.folder)
        with files.exclusive(private / "training.lock", str(self.folder)):
            yield

    def load_roster(self) -> dict[str, Any] | None:
        file = self._paths and self._paths.roster
        return files.read_json(file, FORMAT) if file and file.exists() else None

    def save_roster(self, roster: Mapping[str, Any]) -> None:
        if file := self._paths and self._paths.roster:
            files.write_json(file, {"format": FORMAT, **roster})

    def load_checkpoint(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        file = self._paths and self._paths.checkpoint(name)
        model = self._paths and self._paths.model(name)
        if file and file.exists():
            arrays, about = files.read_arrays(file, FORMAT)
            if about["ledger"] and model and model.exists():
                released = files.read_arrays(model, FORMAT)[1]["rounds"]
                if released > about["completed"]:
                    raise InputError(
                        f"{model} is of round {released}, but the ledger in private/ is an older "
                        f"one, of round {about['completed']}. Doing those rounds again would be a "
                        "second release. Restore the newest private/, or choose another folder."
                    )
            return arrays, about
        if model and model.exists():
            raise InputError(
                f"{model} exists, but its checkpoint and ledger in private/ are gone. Training it "
                "again would be a second release. Restore private/, or choose another folder."
            )
        return None

    def commit(self, name: str, arrays: Mapping[str, np.ndarray], about: Mapping[str, Any]) -> None:
        """Store a model with its optimiser, clip norm and ledger, all or nothing."""
        if file := self._paths and self._paths.checkpoint(name):
            files.write_arrays(file, arrays, {"format": FORMAT, **about})

    def save_model(
        self, name: str, arrays: Mapping[str, np.ndarray], about: Mapping[str, Any]
    ) -> None:
        """Store a finished model, and say beside it whether it may be published."""
        if not self._paths:
            return
        file, notice = self._paths.model(name), self._paths.notice
        files.write_arrays(file, arrays, {"format": FORMAT, **about})
        lines = notice.read_text().removeprefix(_NOTICE).splitlines() if notice.exists() else []
        lines = [line for line in lines if not line.startswith(f"{file.name}:")]
        verdict = "may be published" if about["publishable"] else "DO NOT PUBLISH"
        if about["publishable"] and about["seeded"]:
            verdict += ", if its seed is secret and cannot be guessed"
        lines.append(f"{file.name}: {verdict}")
        files.write_atomically(notice, _NOTICE + "\n".join(sorted(lines)) + "\n")

    def log(self, entry: dict[str, Any]) -> None:
        """Note what happened in a round, for the operator's eyes only."""
        self.private_log.append(entry)
        if file := self._paths and self._paths.round_log:
            with file.open("a") as log:
                log.write(json.dumps({"format": FORMAT, **entry}) + "\n")
