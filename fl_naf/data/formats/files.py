"""Tell each file's format, from its content first and its name second, and read it."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fl_naf.data.formats.documents import json_values, xml_values
from fl_naf.data.formats.federated import SQLITE
from fl_naf.data.formats.fields import key_of
from fl_naf.data.formats.markup import prose
from fl_naf.data.formats.nested import numbered_rows
from fl_naf.data.formats.pubmed import is_pubmed, read_pubmed
from fl_naf.data.formats.rows import Row, RowReader, Rows
from fl_naf.data.formats.tables import HEADER_WITHIN, csv_rows, find_header, parquet_rows
from fl_naf.data.names import unit_name
from fl_naf.data.records import Note, Options, Reading, Record, located
from fl_naf.data.sources.folders import TEXT_SUFFIXES, SourceFile, find_files
from fl_naf.data.sources.sites import OTHER_TABLES, Sites, site_of_dump, site_of_item
from fl_naf.data.sources.streams import decode, encoding_of, joined, lines_of, opened, suffix_of
from fl_naf.errors import InputError
from fl_naf.progress import task

_JSON = (".json", ".jsonl", ".ndjson")
_HTML = (".html", ".htm")
_JSON_START = re.compile(r'\s*(?:\[\s*)*\{\s*"')
_XML_START = re.compile(r"\s*<(?:\?xml|posts\b|comments\b|users\b)")
_NOT_TEXT = "This is not a text file. Export it as CSV, JSON Lines or text."


def read_files(paths: list[Path], options: Options, scratch: Path) -> Reading:
    """Read files, folders and archives."""
    found = list(find_files(paths, scratch))
    yield from (note for note in found if isinstance(note, Note))
    files = [file for file in found if isinstance(file, SourceFile)]
    apart = len(files) > 1 and not options.one_site
    site_of = {file.path: _site(file, options) for file in files if apart}
    sites = Sites(site_of)
    for file in files:
        if sites.several and (site := site_of[file.path]):
            sites.learn(site, _accounts(file, options))
    with task("Reading", sum(file.path.stat().st_size for file in files)) as progress:
        for file in files:
            name = unit_name(str(file.relative)) if options.unit_field else None
            with located(file.label):
                reader = RowReader(options, name, sites.namer(site_of.get(file.path)))
                yield from reader.read(_rows(file, options, progress.advance))
    yield from (Note("warning", warning) for warning in sites.warnings())


def _rows(file: SourceFile, options: Options, advance: Callable[[int], None]) -> Rows:
    suffix = suffix_of(file.path)
    with opened(file.path, advance) as stream:
        sample = stream.peek()
        if sample.startswith(b"PAR1") or suffix == ".parquet":
            for number, fields in enumerate(parquet_rows(file.path), 1):
                yield from numbered_rows(fields, options, number, "row")
            return
        if sample[257:262] == b"ustar" or sample.startswith(b"\x28\xb5\x2f\xfd"):
            raise InputError("Tar and zstd files are not read. Unpack it and give the result.")
        if sample.startswith((b"%PDF", b"\xd0\xcf\x11\xe0", b"\x89PNG", SQLITE)):
            raise InputError(_NOT_TEXT)
        chunks = decode(stream, options.encoding or encoding_of(sample))
        start = next(chunks, "")
        chunks = chain([start], chunks)
        match _format(start, suffix, options):
            case "empty":
                yield Note("ignored", "empty file")
            case "json":
                for line, value in json_values(chunks, by_line=suffix in _JSON[1:]):
                    yield from numbered_rows(value, options, line)
            case "xml":
                for table, line, value in xml_values(chunks):
                    if table == "users":
                        break
                    if f"{table}.xml" in OTHER_TABLES:
                        raise InputError("Only Posts.xml and Comments.xml hold a user's own text.")
                    yield Row(value, line)
            case "table":
                yield from csv_rows(lines_of(chunks), options)
            case "pubmed":
                yield from read_pubmed(lines_of(chunks), options)
            case _:
                yield from _read_prose(file, chunks, options)


def _format(start: str, suffix: str, options: Options) -> str:
    if start.count("\0") > max(2, len(start) // 100):
        raise InputError(_NOT_TEXT)
    if not start.strip() and len(start) < 1 << 16:
        return "empty"
    by_name = options.unit_field in ("file", "folder") and not options.text_field
    if suffix in _HTML or (by_name and suffix in TEXT_SUFFIXES):
        return "prose"
    if suffix in _JSON or _JSON_START.match(start):
        return "json"
    if suffix == ".xml" or _XML_START.match(start):
        return "xml"
    lines = start.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]
    has_header = find_header(lines[:5], options._replace(public=False))
    if not has_header and is_pubmed(lines):
        return "pubmed"
    if suffix in (".txt", ""):
        # A table without a header is refused as one, not read as a single author's prose.
        filled = [line.strip() for line in lines if line.strip()]
        tabbed = len(filled) > 1 and all("\t" in line for line in filled[:-1])
        return "table" if has_header or (tabbed and not options.public) else "prose"
    return "prose" if suffix in TEXT_SUFFIXES else "table"


def _read_prose(file: SourceFile, chunks: Iterator[str], options: Options) -> Reading:
    """One record, whose unit is the file or the outermost folder inside the source."""
    asked, parts = key_of(options.unit_field or "file"), file.relative.parts
    is_html = suffix_of(file.path) in _HTML
    if asked not in ("file", "folder", "author") or options.text_field:
        raise InputError(
            "This is plain text, with no header that names those fields. "
            "Its --unit-field can be `file` or `folder`."
        )
    if len(parts) > 1 and not options.unit_field:
        yield Note(
            "warning",
            "Each text file is one unit. If a folder holds one author's files, that author is "
            "several units: pass --unit-field folder.",
        )
    yield Note("unit_field", "file" if asked == "file" else "folder")
    name = str(file.relative) if asked == "file" else parts[0] if len(parts) > 1 else None
    for text in chunks if options.public and not is_html else [joined(chunks)]:
        yield Record(unit_name(name), *prose(text, "auto" if is_html else "plain"), spelling=name)


def _site(file: SourceFile, options: Options) -> str | None:
    """The Stack Exchange site that a dump's table or a page from the API comes from."""
    if not file.path.is_file() or suffix_of(file.path) not in (".xml", *_JSON):
        return None
    if suffix_of(file.path) == ".xml":
        return site_of_dump(file.path)
    return next(filter(None, map(site_of_item, islice(_fields(file, options), 100))), None)


def _accounts(file: SourceFile, options: Options) -> Iterator[tuple[object, object]]:
    """The user ids and account ids in a dump's table of users, or in a page from the API."""
    if suffix_of(file.path) != ".xml":
        owners = [fields.get("owner") for fields in _fields(file, options)]
        yield from ((o.get("user_id"), o.get("account_id")) for o in owners if type(o) is dict)
        return
    with located(file.label), opened(file.path) as stream:
        chunks = decode(stream, options.encoding or encoding_of(stream.peek()))
        for table, _, row in xml_values(chunks):
            if table != "users":
                break
            yield row.get("Id"), row.get("AccountId")


def _fields(file: SourceFile, options: Options) -> Iterator[Any]:
    with located(file.label):
        yield from (row.fields for row in _rows(file, options, lambda _: None) if type(row) is Row)
