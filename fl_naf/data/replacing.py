"""Replacing a corpus folder, whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fl_naf.data.corpus import FILES, Corpus
from fl_naf.errors import InputError
from fl_naf.files import exclusive


@contextmanager
def replacing(out: Path) -> Iterator[tuple[Path, Path]]:
    """A folder that becomes `out` if the block succeeds, and one for scratch files."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose a folder for --out.")
    if os.path.ismount(out) or out == Path.cwd():
        raise InputError(f"{out} is in use and cannot be replaced. Choose a folder inside it.")
    own = set(FILES) if Corpus.is_corpus(out) else set()
    if out.is_dir() and set(os.listdir(out)) - own - {".DS_Store"}:
        raise InputError(f"{out} holds files that are not a corpus. Choose a new or empty folder.")
    work = out.with_name(f".{out.name}.partial")
    new, old, scratch, lock = (
        work / "new",
        work / "old",
        work / "scratch",
        work.with_suffix(".lock"),
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        lock.touch()
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    with exclusive(lock, str(out)):
        try:
            _clear(work, out)
            new.mkdir(parents=True)
            scratch.mkdir()
            yield new, scratch
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            _clear(work, out)
            with suppress(OSError):
                lock.unlink()


def _clear(work: Path, out: Path) -> None:
    """Remove what a run left, first putting the old corpus back if it stopped mid-swap."""
    if (work / "old").exists() and not out.exists():
        (work / "old").rename(out)
    shutil.rmtree(work, ignore_errors=True)
