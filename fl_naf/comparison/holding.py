"""Take a folder for a run or a sweep, keep others out of it, and leave nothing if it is refused."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from fl_naf import files
from fl_naf.errors import InputError
from fl_naf.models import own
from fl_naf.paths import RunPaths

_Opened = TypeVar("_Opened")


@contextmanager
def holding(manifest: Path, open_folder: Callable[[], _Opened]) -> Iterator[_Opened]:
    """Lock the folder of `manifest`, which is `run.json` or `sweep.json`, and open it."""
    out = manifest.parent
    _check_folder(manifest)
    existed = out.exists()
    with files.exclusive(files.make_private(out) / "compare.lock", str(out)):
        try:
            opened = open_folder()
        except InputError:
            if not existed:
                shutil.rmtree(out, ignore_errors=True)
            raise
        yield opened


def _check_folder(manifest: Path) -> None:
    out, paths = manifest.parent, RunPaths(manifest.parent)
    if out.is_dir() and not manifest.exists():
        others = {entry.name for entry in out.iterdir() if not entry.name.startswith(".")}
        if paths.private.is_dir():  # A start that was refused may have left these.
            others -= {own.RECORD, own.TOKENIZER}
        if others := others - {paths.private.name, paths.vocabulary.name}:
            first = min(others & {paths.run.name, paths.sweep.name} or others)
            raise InputError(
                f"{out} is not a {manifest.stem} folder, and holds {first}. Choose a new or empty "
                "--out."
            )
