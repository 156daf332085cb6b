"""`prepare`: sources in, a corpus folder out, whole or not at all."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fl_naf.data.build import MIN_WORD_UNITS, Builder
from fl_naf.data.corpus import FILES, FORMAT, MANIFEST, Corpus
from fl_naf.data.docstrings import docstrings
from fl_naf.data.download import FEDERATED, SITE, fetch_federated, fetch_site
from fl_naf.data.encoding import check_encoding
from fl_naf.data.intake import Intake, Options, printable
from fl_naf.data.objects import read_object
from fl_naf.data.public import PublicText
from fl_naf.data.readers import is_federated, read_database, read_files
from fl_naf.data.wordlist import read_words
from fl_naf.errors import InputError
from fl_naf.files import exclusive, write_json
from fl_naf.units import SPLITS

_BUILT_IN = "docstrings"


def prepare(
    sources: Any,
    out: str | Path,
    *,
    public: Any = None,
    unit_field: str | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    vocabulary: str | Path | None = None,
    date_split_test: bool = False,
    one_site: bool = False,
) -> Corpus:
    """Read `sources` and write a corpus into the folder `out`.

    What is stored for a unit depends on that unit's records and the vocabulary alone, and the
    vocabulary on the `public` units alone.

    Parameters
    ----------
    sources
        A file, folder or archive; the name "docstrings", "stackoverflow" or of a Stack Exchange
        site; or a list of those. Or an iterable of (unit, text) pairs or of rows, a mapping from
        unit to text, a Hugging Face data set, or a flwr-datasets partitioner.
    out
        A new or empty folder, or a corpus, which is replaced only once the new one is whole.
    public
        Text that is free to use, in any form that `sources` takes, or a corpus. It needs no
        authors, and the other options do not apply to it. It becomes the `public` split. Without
        it, a tenth of the data's units are `public`, and they get no protection.
    unit_field
        The field that names the unit, or "author", "post", "file", "folder" or "partition".
    text_field
        The field that holds the text, or several with commas between.
    encoding
        The encoding of files that have no byte-order mark.
    vocabulary
        A file with one word a line, or "published" for the federated data set's own list.
    date_split_test
        Test on the federated data set's published test split, which shares users with train.
    one_site
        Take all Stack Exchange user ids as those of one site, whatever the folders are called.

    Raises
    ------
    InputError
        If a source cannot be read without guessing. `out` is then left as it was.
    """
    options = Options(unit_field, text_field, encoding, date_split_test, one_site)
    check_encoding(encoding)
    given, records = _sort_out(sources)
    _check_sources(given, options)
    if isinstance(public, list | tuple) and not public:
        public = None
    _check_apart(given, public)
    out = Path(out).expanduser().resolve()
    with _replacing(out) as (folder, scratch):
        words, origin = read_words(vocabulary, encoding) if vocabulary else (None, "public")
        paths = _all_paths(given)
        federated = _has_federated(paths, len(given), options)
        with (scratch / "spool").open("w+b") as spool:
            builder = Builder(folder, spool, words, tokenized=federated)
            public_source = None
            if public is not None:
                public_source = _read_public(public, PublicText(builder, federated), scratch)
                builder.authors_may_be_public = False
            intake = Intake(builder, options, scratch)
            _read(given, paths, records, federated, intake)
            account = intake.account()
            counts, fingerprint = builder.finish()
        if not counts["sentences"] or intake.records == intake.skipped.total():
            raise _nothing_read(given, intake)
        _warn_of_gaps(counts, origin, intake)
        source = _source_name(given, sources, intake)
        summary = {"source": source, "records": intake.records, **counts, "vocabulary": origin}
        summary["public_source"] = public_source
        manifest = {"format": FORMAT, "fingerprint": fingerprint, "tokenized": federated}
        write_json(folder / MANIFEST, manifest | {"summary": summary | account})
    return Corpus(out)


def _read(
    given: list[str | Path], paths: list[Path], records: Any, federated: bool, intake: Intake
) -> None:
    if federated:
        read_database(paths[0], intake)
    elif paths:
        read_files(paths, intake)
    if _BUILT_IN in given:
        intake.unit_fields[_BUILT_IN] = "documented object"
        for name, text in docstrings():
            intake.add(name, text)
    if records is not None:
        read_object(records, f"The {type(records).__name__}", intake)


def _read_public(public: Any, text: PublicText, scratch: Path) -> str:
    """Read the public text, and return its description."""
    given, records = _sort_out(public)
    intake = Intake(text, Options(one_site=True, public=True), scratch)
    raw = [source for source in given if not Corpus.is_corpus(source)]
    try:
        _check_sources(raw, intake.options)
        paths = _all_paths(raw)
        _read(raw, paths, records, _has_federated(paths, len(raw), intake.options), intake)
        for corpus in map(Corpus, filter(Corpus.is_corpus, given)):
            for unit in chain.from_iterable(map(corpus.units, SPLITS)):
                intake.add(unit, "\n\n".join(corpus.texts(unit)))
        if intake.records == intake.skipped.total():
            raise InputError("It holds no text.")
    except InputError as error:
        hint = " For options of its own, prepare it alone and give that corpus to --public."
        raise InputError(f"The public text: {error}{hint * ('--' in str(error))}") from error
    intake.unit_fields.clear()
    return _source_name(given, public, intake)


def _check_apart(given: list[str | Path], public: Any) -> None:
    """Refuse public text that is also the data, whose authors would then have no protection."""
    for free in [] if isinstance(public, Iterator) else _sort_out(public)[0]:
        for source in given:
            one, other = Path(free).resolve(), Path(source).resolve()
            if one.is_relative_to(other) or other.is_relative_to(one):
                raise InputError(
                    f"The public text {printable(free)} overlaps the data {printable(source)}, "
                    "which would leave it unprotected. Keep the two apart."
                )


def _sort_out(sources: Any) -> tuple[list[str | Path], Any]:
    """The paths (as `Path`) and names (as `str`) in `sources`, or else the records it holds."""
    if isinstance(sources, Corpus):
        sources = sources.path
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    if isinstance(sources, Iterator):
        first = list(islice(sources, 1))
        sources = chain(first, sources)
        if not (first and isinstance(first[0], str | os.PathLike)):
            return [], sources
        sources = list(sources)
    if isinstance(sources, set | frozenset):
        sources = sorted(sources, key=str)
    if not isinstance(sources, list | tuple) or not all(
        isinstance(source, str | os.PathLike) for source in sources
    ):
        return [], sources
    given: list[str | Path] = []
    for source in sources:
        name = os.fspath(source)
        if not name:
            raise InputError("A source's name is empty. Give a file, a folder or `docstrings`.")
        is_name = name in (_BUILT_IN, FEDERATED) or SITE.fullmatch(name)
        on_disk = os.path.exists(name) and not Corpus.is_corpus(name)
        given.append(name if is_name and not on_disk else Path(name).expanduser())
    return given, None


def _check_sources(given: list[str | Path], options: Options) -> None:
    """Whatever can be refused before a download starts."""
    for source in given:
        if isinstance(source, Path) and not os.path.exists(source):
            raise InputError(
                f"{printable(source)} does not exist. Give a file, a folder, `{_BUILT_IN}`, "
                f"`{FEDERATED}` or a site such as ai.stackexchange.com."
            )
        if isinstance(source, Path) and Corpus.is_corpus(source):
            raise InputError(f"{source} is already a corpus. Give it to `fl-naf compare`.")
    if FEDERATED in given and len(given) > 1:
        raise _federated_alone()
    if given in ([_BUILT_IN], [FEDERATED]) and (options.unit_field or options.text_field):
        raise InputError(
            f"`{given[0]}` has its own units. Leave out --unit-field and --text-field."
        )


def _all_paths(given: list[str | Path]) -> list[Path]:
    return [path for source in given for path in _paths(source, len(given) > 1)]


def _paths(source: str | Path, several: bool) -> list[Path]:
    if isinstance(source, Path):
        return [source]
    if source == _BUILT_IN:
        return []
    return [fetch_federated()] if source == FEDERATED else fetch_site(source, users=several)


def _has_federated(paths: list[Path], sources: int, options: Options) -> bool:
    found = False
    for path in paths:
        try:
            found |= is_federated(path)
        except InputError as error:
            raise InputError(f"{printable(path)}: {error}") from error
    if found and sources > 1:
        raise _federated_alone()
    if options.date_split_test and not found:
        raise InputError("--date-split-test is for the federated data set. Leave it out.")
    return found


def _federated_alone() -> InputError:
    return InputError("The federated data set has its own splits and tokens. Prepare it alone.")


def _nothing_read(given: list[str | Path], intake: Intake) -> InputError:
    where = ", ".join(map(printable, given[:3])) or "the source"
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in intake.skipped.items())
    if not intake.records:
        return InputError(f"There are no records in {where}: it is empty. Give text by author.")
    return InputError(
        f"No record in {where} has both a unit and text ({reasons or 'no words'}). "
        "Check --unit-field and --text-field."
    )


def _warn_of_gaps(counts: Mapping[str, Any], origin: str, intake: Intake) -> None:
    if origin == "published":
        intake.warn(
            "The published vocabulary was counted over training users, so it is outside every "
            "guarantee."
        )
    if not counts["vocabulary_words"]:
        intake.warn(
            f"No word is used by {MIN_WORD_UNITS} public units, so every word is unknown. "
            "Give more text with --public, or pass --vocabulary FILE."
        )
    for split in ("train", "test"):
        if not counts["splits"][split]:
            intake.warn(f"No unit is in the {split} split: there are too few units.")


def _source_name(given: list[str | Path], sources: Any, intake: Intake) -> str:
    """The sources' names without their folders, unless they are also the names of units."""
    if not given:
        return f"a Python {type(sources).__name__}"
    by_name = intake.unit_fields.keys() & {"file", "folder"}
    if len(given) > 8 or (by_name and (len(given) > 1 or not Path(given[0]).is_dir())):
        return f"{len(given):,} file(s) or folder(s)"
    return ", ".join(printable(os.path.basename(os.path.abspath(source))) for source in given)


@contextmanager
def _replacing(out: Path) -> Iterator[tuple[Path, Path]]:
    """A folder that becomes `out` if the block succeeds, and one for scratch files."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose a folder for --out.")
    if os.path.ismount(out) or out == Path.cwd():
        raise InputError(f"{out} is in use and cannot be replaced. Choose a folder inside it.")
    own = set(FILES) if Corpus.is_corpus(out) else set()
    if out.is_dir() and set(os.listdir(out)) - own - {".DS_Store"}:
        raise InputError(f"{out} holds files that are not a corpus. Choose a new or empty folder.")
    work = out.with_name(f".{out.name}.partial")
    new, old, scratch = work / "new", work / "old", work / "scratch"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        work.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    with exclusive(work / "lock", str(out)):
        try:
            _clear(work, out)
            new.mkdir()
            scratch.mkdir()
            yield new, scratch
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            _clear(work, out)
            with suppress(OSError):
                (work / "lock").unlink()
                work.rmdir()


def _clear(work: Path, out: Path) -> None:
    """Remove what a run left, first putting the old corpus back if it stopped mid-swap."""
    if (work / "old").exists() and not out.exists():
        (work / "old").rename(out)
    for name in ("new", "old", "scratch"):
        shutil.rmtree(work / name, ignore_errors=True)
