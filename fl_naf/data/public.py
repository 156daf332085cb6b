"""Text that is free to use, as the `public` split in place of a tenth of the data's authors."""

import re
from collections import Counter
from collections.abc import Iterator

from fl_naf.data.build import Builder
from fl_naf.data.tokens import BREAK, tokenize
from fl_naf.units import Split

PIECE = 1500
"""Characters after which a public unit is full: about 20 sentences."""
_PASSAGE = re.compile(
    rf".{{1,{PIECE}}}(?:\Z|\n\s*\n|[.!?]\s|[。！？])|.{{1,{PIECE}}}\s|.{{1,{PIECE}}}", re.DOTALL
)


class PublicText:
    """Deals public records into units of about `PIECE` characters.

    Training reads only a unit's first sentences, so a book as one unit would be mostly unread.
    The names start with a capital, and so differ from the data's, whose case is folded.
    """

    def __init__(self, builder: Builder, tokenized: bool) -> None:
        self._builder, self._tokenized = builder, tokenized
        self._pieces: Counter[str] = Counter()
        self._filled: Counter[str] = Counter()

    def add(self, unit: str, text: str, split: Split | None = None) -> None:
        """Add one record of the author `unit`, which is empty if there is none."""
        for passage in filter(None, map(str.strip, _PASSAGE.findall(text))):
            if self._filled[unit] + len(passage) // 2 > PIECE:
                self._pieces[unit] += 1
                self._filled[unit] = 0
            self._filled[unit] += len(passage)
            for record in _sentences(passage) if self._tokenized else [passage]:
                self._builder.add(f"Public:{unit}#{self._pieces[unit] + 1}", record, "public")


def _sentences(text: str) -> Iterator[str]:
    return filter(None, map(str.strip, " ".join(tokenize(text)).split(BREAK)))
