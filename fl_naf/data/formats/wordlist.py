"""A vocabulary that the caller supplies, in place of the one counted over `public` units."""

import re
import tarfile
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from fl_naf.data.limits import damage_refused
from fl_naf.data.records import located
from fl_naf.data.sources.download import fetch_word_counts
from fl_naf.data.sources.streams import decode, encoding_of, lines_of, opened, suffix_of
from fl_naf.data.tokens import BREAK, MAX_WORDS, Vocabulary
from fl_naf.errors import InputError

_ENTRY = re.compile(r"(\S+?)(?:\s+\d+)?")


def read_words(source: str | Path, encoding: str | None) -> tuple[list[str], str]:
    """The words, commonest first, and their origin: "published" or "file"."""
    path = fetch_word_counts() if source == "published" else Path(source).expanduser()
    published = path.name.startswith("stackoverflow.word_count")
    with located(f"The vocabulary {path}"):
        is_json = suffix_of(path) == ".json"
        found = Vocabulary.load(path).words if is_json else _entries(_lines(path, encoding))
        # Folding the case can join words, so more are read than are kept.
        words = list(islice(found, 4 * MAX_WORDS))
        if not words or any(BREAK in word for word in words):
            raise InputError("It holds no words, or is not a text file. Write one on each line.")
    if published:
        words = ["<url>" if word == "<URL>" else word for word in words]
    elif not is_json:
        words = [unicodedata.normalize("NFC", word).lower() for word in words]
    return list(dict.fromkeys(words))[:MAX_WORDS], "published" if published else "file"


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with opened(path) as stream:
        if suffix_of(path) != ".tar":
            yield from lines_of(decode(stream, encoding or encoding_of(stream.peek())))
            return
        with damage_refused("archive"), tarfile.open(fileobj=stream, mode="r|") as archive:
            members = filter(None, map(archive.extractfile, archive))
            yield from (line.decode(encoding or "utf-8") for line in next(members, []))


def _entries(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if entry := _ENTRY.fullmatch(line.strip()):
            yield entry[1]
        elif line.strip():
            raise InputError(f"Line {number} is neither a word nor a word and its count.")
