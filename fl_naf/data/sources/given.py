"""What the caller gave as sources: paths, names of downloads, or Python objects."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fl_naf.data.corpus import Corpus
from fl_naf.data.records import printable
from fl_naf.data.sources.download import FEDERATED, SITE, fetch_federated, fetch_site
from fl_naf.errors import InputError

BUILT_IN = "docstrings"


class Sources(NamedTuple):
    """Paths (as `Path`) and names (as `str`), or else a Python object that holds records."""

    given: list[str | Path]
    records: Any = None

    def paths(self) -> Iterator[Path]:
        """The files and folders, downloaded if need be."""
        for source in self.given:
            if isinstance(source, Path):
                yield source
            elif source == FEDERATED:
                yield fetch_federated()
            elif source != BUILT_IN:
                yield from fetch_site(source, users=len(self.given) > 1)

    def name(self, *, name_units: bool = False) -> str:
        """The sources' names without their folders, unless they also `name_units`."""
        given = self.given
        if not given:
            return "Python records"
        if len(given) > 8 or (name_units and (len(given) > 1 or not Path(given[0]).is_dir())):
            return f"{len(given):,} file(s) or folder(s)"
        return ", ".join(printable(os.path.basename(os.path.abspath(each))) for each in given)


def sort_out(sources: Any) -> Sources:
    """Tell what `sources` is, and refuse a path that does not exist."""
    if isinstance(sources, str | os.PathLike | Corpus):
        sources = [sources.path if isinstance(sources, Corpus) else sources]
    elif isinstance(sources, set | frozenset):
        sources = sorted(sources, key=str)
    elif isinstance(sources, Iterator):
        first = list(islice(sources, 1))
        sources = chain(first, sources)
        sources = list(sources) if first and isinstance(first[0], str | os.PathLike) else sources
    if isinstance(sources, list | tuple) and all(isinstance(s, str | os.PathLike) for s in sources):
        return Sources([_path_or_name(os.fspath(source)) for source in sources])
    return Sources([], sources)


def _path_or_name(name: str) -> str | Path:
    path = Path(name).expanduser()
    exists = bool(name) and os.path.exists(path)
    if (name in (BUILT_IN, FEDERATED) or SITE.fullmatch(name)) and (
        not exists or Corpus.is_corpus(path)
    ):
        return name
    if not exists:
        raise InputError(
            f"{printable(name or 'An empty name')} does not exist. Give a file, a folder, "
            f"`{BUILT_IN}`, `{FEDERATED}` or a site such as ai.stackexchange.com."
        )
    return path
