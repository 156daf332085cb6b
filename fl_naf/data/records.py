"""What readers yield, and the tally of it that becomes the summary."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from fl_naf.data.names import unit_name
from fl_naf.errors import InputError
from fl_naf.units import Split


class Options(NamedTuple):
    """The caller's choices about reading; see `prepare`. `public` text needs no authors."""

    unit_field: str | None = None
    text_field: str | None = None
    encoding: str | None = None
    date_split_test: bool = False
    one_site: bool = False
    public: bool = False

    @property
    def by_number(self) -> bool:
        """Whether the fields are given as the numbers of columns, for a table with no header."""
        unit = "1" if self.unit_field in ("post", "file") else self.unit_field
        return f"{unit}{self.text_field}".replace(",", "").isdecimal()


class NoRecords(InputError):
    """A source has no author field or no text field. In a folder, such a file is passed over."""


class Record(NamedTuple):
    """One text as plain prose. `unit` is None if it has no single author."""

    unit: str | None
    text: str
    code_blocks: int = 0
    split: Split | None = None
    spelling: object = None
    """The unit as the source wrote it."""


class Note(NamedTuple):
    """A fact for the summary. It reaches the report, so it holds no text and no unit's name.

    "skipped" is a record that is left out, and "ignored" a row or file that is no record.
    """

    topic: Literal[
        "skipped", "ignored", "edited", "encoding", "unit_field", "text_field", "warning"
    ]
    what: str
    times: int = 1


Reading = Iterator[Record | Note]


class Tally:
    """Counts what passes through `kept`."""

    def __init__(self) -> None:
        self.notes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.with_text = self._code_blocks = 0
        self._spellings: set[str] = set()

    def kept(self, items: Iterable[Record | Note]) -> Iterator[Record]:
        """The records that have a unit. One without text still puts its unit in the population."""
        for item in items:
            if isinstance(item, Note):
                if item.times:
                    self.notes[item.topic][item.what] += item.times
            elif item.unit is None:
                self.notes["skipped"]["no single author"] += 1
            else:
                if item.text:
                    self.with_text += 1
                else:
                    self.notes["skipped"]["only code" if item.code_blocks else "no text"] += 1
                if type(item.spelling) is str:
                    self._spellings.add(item.spelling)
                self._code_blocks += item.code_blocks
                yield item

    def summary(self) -> dict[str, Any]:
        """The part of the summary that tells what was read."""
        notes, warnings = self.notes, list(self.notes["warning"])
        if merged := len(self._spellings) - len(set(map(unit_name, self._spellings))):
            warnings.append(
                f"{merged:,} id(s) differ from another only in case, spacing or number format, "
                "and were counted as the same unit."
            )
        for whole in sorted(notes["unit_field"].keys() & {"file", "folder"}):
            warnings.append(
                f"Each {whole} is one unit. Someone who wrote in several {whole}s is several units "
                "and is not protected, and all who wrote in one count as one author."
                + " If each author has a folder, pass --unit-field folder."
                * (whole == "file")
            )
        if len(notes["unit_field"]) > 1:
            warnings.append(
                f"The sources name units in different ways ({', '.join(notes['unit_field'])})."
                " Unless the values match, one author is several units and is not protected."
            )
        return {
            "records": self.with_text + notes["skipped"].total(),
            **{topic: dict(sorted(notes[topic].items())) for topic in ("skipped", "ignored")},
            "edited_by_others": notes["edited"].total(),
            "code_blocks": self._code_blocks,
            **{
                topic: ", ".join(notes[topic]) for topic in ("unit_field", "text_field", "encoding")
            },
            "warnings": warnings,
        }


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place` in front of any refusal in the block."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{printable(place)}: {error}") from error


def printable(text: object) -> str:
    """`text` with whatever a terminal would act on spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def content_name(text: str) -> str:
    """A name for a unit that has only its text. Its position would depend on other units."""
    words = " ".join(text.split()).encode(errors="backslashreplace")
    return f"text:{hashlib.sha256(words).hexdigest()[:20]}"
