"""PubMed RCT's layout: a labelled sentence a line, a blank line between abstracts."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain

from fl_naf.data.formats.markup import prose
from fl_naf.data.limits import MAX_RECORD, too_long
from fl_naf.data.records import Note, Options, Reading, Record, content_name
from fl_naf.errors import InputError

_ID = re.compile(r"###(\d+)\W*")
_LABELLED = re.compile(
    r"(?:background|objective|problem|method|result|conclusion)s?\t", re.IGNORECASE
)


def is_pubmed(lines: Sequence[str]) -> bool:
    """Whether the first `lines` of a file are in this layout."""
    filled = [line for line in lines if line.strip()]
    labelled = sum(bool(_LABELLED.match(line)) for line in filled)
    return any(map(_ID.fullmatch, filled[:1])) or 2 * labelled > len(filled)


def read_pubmed(lines: Iterable[str], options: Options) -> Reading:
    """Read one abstract as one unit, named by its `###PMID` line or else by its text."""
    if options.unit_field not in (None, "post") or options.text_field:
        raise InputError("Each abstract is one unit. Leave out --unit-field and --text-field.")
    yield Note("unit_field", "abstract")
    pmid, sentences, size = "", list[str](), 0
    for number, line in enumerate(chain(lines, ["###0"]), 1):
        heading, cells = _ID.fullmatch(line), line.strip().split("\t")
        # Where abstracts have ids, a stray blank line must not cut one in two.
        if heading or (cells == [""] and not pmid):
            if text := " ".join(sentences):
                yield Record(f"pmid:{pmid}" if pmid else content_name(text), *prose(text, "plain"))
            pmid, sentences, size = heading[1] if heading else "", [], 0
        elif len(cells) == 2 and len(cells[0].split()) == 1:
            sentences.append(cells[1].strip())
            size += len(line)
            if size > MAX_RECORD:
                raise too_long()
        elif cells != [""]:
            raise InputError(f"line {number}: Expected a label, a tab and a sentence. Repair it.")
