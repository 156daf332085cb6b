"""How much a source may ask of the machine, and the refusals beyond that."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fl_naf.errors import InputError

MAX_RECORD = 1 << 24
"""Characters in one record: a line, a cell, an XML row or a text file."""
MAX_DOCUMENT = 1 << 28
"""Characters in a JSON document that is not JSON Lines, and is therefore parsed whole."""
MAX_BLANK = 1 << 21
"""White space in a row: twice the lines of an empty spreadsheet."""
MAX_DEPTH = 100
"""Levels of nesting in JSON and XML."""
MAX_HTML_DEPTH = 1000
"""Open tags in one record's HTML, where people leave many unclosed."""
MAX_EXPANSION = 200
"""How many times its size a compressed file may unpack to, beyond `FREE_EXPANSION` bytes."""
FREE_EXPANSION = 1 << 26
MAX_MEMBERS = 1_000_000


def too_long(limit: int = MAX_RECORD) -> InputError:
    """The refusal of a record or document above `limit`."""
    return InputError(
        f"A record or JSON document is longer than the limit of {limit:,} characters. "
        "Split it into several records with the same unit, as in JSON Lines."
    )


def too_deep(limit: int = MAX_DEPTH) -> InputError:
    """The refusal of nesting beyond `limit`."""
    return InputError(f"The nesting is deeper than the limit of {limit:,} levels. Flatten it.")


def check_expansion(packed: int, unpacked: int) -> None:
    """Refuse `packed` bytes that grow into `unpacked` as only a decompression bomb does."""
    if unpacked > FREE_EXPANSION + MAX_EXPANSION * packed:
        raise InputError(
            f"It expands to over {MAX_EXPANSION} times its size, which is the limit. "
            "If you trust it, unpack it yourself and give the result."
        )


def check_space(folder: Path, needed: int, work: str) -> None:
    """Refuse `work` if the disk of `folder` has less than `needed` bytes free."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{work} needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free in "
            f"{folder}. Make room, or choose a larger disk."
        )


@contextmanager
def damage_refused(what: str) -> Iterator[None]:
    """Turn the many errors of a library that unpacks into one refusal. The system's pass."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | MemoryError) or getattr(error, "errno", 0) not in (
            0,
            None,
            22,
        ):
            raise
        raise InputError(
            f"The {what} is damaged, cut short or locked ({type(error).__name__}). Get it again."
        ) from error
