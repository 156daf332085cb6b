"""Text that is free to use, as the `public` split in place of a tenth of the data's authors."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from fl_naf.data.records import Record
from fl_naf.data.tokens import BREAK, tokenize

PIECE = 1500
"""Characters after which a public unit is full: about 20 sentences."""
_PASSAGE = re.compile(
    rf".{{1,{PIECE}}}(?:\Z|\n\s*\n|[.!?]\s|[。！？])|.{{1,{PIECE}}}\s|.{{1,{PIECE}}}", re.DOTALL
)


def public_units(records: Iterable[Record], tokenized: bool) -> Iterator[tuple[str, str]]:
    """The records, dealt into units of about `PIECE` characters by one author or by none.

    Training reads only a unit's first sentences, so a book as one unit would be mostly unread.
    The names start with a capital, and so differ from the data's, whose case is folded.
    """
    pieces, filled = Counter[str](), Counter[str]()
    for record in records:
        author = record.unit or ""
        for passage in filter(None, map(str.strip, _PASSAGE.findall(record.text))):
            if filled[author] + len(passage) // 2 > PIECE:
                pieces[author], filled[author] = pieces[author] + 1, 0
            filled[author] += len(passage)
            for text in " ".join(tokenize(passage)).split(BREAK) if tokenized else [passage]:
                yield f"Public:{author}#{pieces[author] + 1}", text.strip()
