"""Where every reader delivers: names the unit, cleans the text and counts what is left out."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_naf.data.build import Builder
from fl_naf.data.limits import MAX_RECORD, too_long
from fl_naf.data.markup import Markup, prose
from fl_naf.data.names import unit_name
from fl_naf.data.public import PublicText
from fl_naf.errors import InputError
from fl_naf.units import Split

NO_AUTHOR = "no single author"


@dataclass(frozen=True)
class Options:
    """The caller's choices about reading; see `prepare`."""

    unit_field: str | None = None
    text_field: str | None = None
    encoding: str | None = None
    date_split_test: bool = False
    one_site: bool = False
    public: bool = False


def printable(text: object) -> str:
    """`text` with whatever a terminal would act on spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def content_name(text: str) -> str:
    """A name for a unit that has only its text. Its position would depend on other units."""
    words = " ".join(text.split()).encode(errors="backslashreplace")
    return f"text:{hashlib.sha256(words).hexdigest()[:20]}"


class Intake:
    """Receives the records of all sources, and keeps the account of them for the summary."""

    def __init__(self, builder: Builder | PublicText, options: Options, scratch: Path) -> None:
        self._builder, self.options, self.scratch = builder, options, scratch
        self.records = self.code_blocks = self.characters = 0
        self.skipped: Counter[str] = Counter()
        self.ignored: Counter[str] = Counter()
        self.warnings: list[str] = []
        self.unit_fields: dict[str, str] = {}
        self.text_fields: dict[str, str] = {}
        self.position = 0
        """The line or record that is being read, for messages; 0 if there is none."""
        self.counting = "line"
        self._names: dict[str, str | None] = {}

    @contextmanager
    def reading(self, label: object) -> Iterator[None]:
        """Put `label` and the position in front of any refusal in the block."""
        self.position, self.counting = 0, "line"
        try:
            yield
        except InputError as error:
            where = f", {self.counting} {self.position}" if self.position else ""
            raise InputError(f"{printable(label)}{where}: {error}") from error

    def name(self, value: object) -> str | None:
        """`unit_name(value)`, remembering the spellings met."""
        if type(value) is not str:
            return unit_name(value)
        if value not in self._names:
            self._names[value] = unit_name(value)
        return self._names[value]

    def add(
        self,
        unit: str | None,
        text: str,
        markup: Markup = "plain",
        *,
        title: str = "",
        split: Split | None = None,
    ) -> None:
        """Take one record of the unit with this final name."""
        if len(text) + len(title) > MAX_RECORD:
            raise too_long()
        self.characters += len(text)
        if unit is None and not self.options.public:
            self.skip(NO_AUTHOR)
            return
        text, blocks = prose(text, markup)
        if title:
            text = f"{prose(title, 'title')[0]}\n\n{text}".strip()
        self.records += 1
        self.code_blocks += blocks
        if not text:
            self.skipped["only code" if blocks else "no text"] += 1
        self._builder.add(unit or "", text, split)

    def skip(self, reason: str) -> None:
        """Count a record that is read and left out."""
        self.records += 1
        self.skipped[reason] += 1

    def ignore(self, reason: str, count: int = 1) -> None:
        """Count rows or files that are no records, such as a title above a table."""
        if count:
            self.ignored[reason] += count

    def warn(self, message: str) -> None:
        """Add a warning. It reaches the report, so it must hold no text and no unit's name."""
        if message not in self.warnings:
            self.warnings.append(message)

    def account(self) -> dict[str, Any]:
        """The part of the summary that tells what was read."""
        names = [name for name in self._names.values() if name is not None]
        if merged := len(names) - len(set(names)):
            self.warn(
                f"{merged:,} id(s) differ from another only in case, spacing or number format, "
                "and were counted as the same unit."
            )
        if len(self.unit_fields) > 1:
            ways = ", ".join(self.unit_fields.values())
            self.warn(
                f"The sources name units in different ways ({ways})."
                " Unless the values match, one author is several units and is not protected."
            )
        return {
            "skipped": dict(sorted(self.skipped.items())),
            "ignored": dict(sorted(self.ignored.items())),
            "code_blocks": self.code_blocks,
            "unit_field": ", ".join(self.unit_fields.values()),
            "text_field": ", ".join(self.text_fields.values()),
            "warnings": self.warnings,
        }
