"""Tell each file's format, from its content first and its name second, and read it."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fl_naf.data.documents import json_items, xml_rows
from fl_naf.data.encoding import decode, joined, lines_of
from fl_naf.data.federated import SQLITE, read_federated
from fl_naf.data.fields import Rows, key_of
from fl_naf.data.folders import TEXT_SUFFIXES, SourceFile, find_files
from fl_naf.data.intake import Intake
from fl_naf.data.pubmed import is_pubmed, read_pubmed
from fl_naf.data.sites import OTHER_TABLES, Sites, site_of_dump, site_of_item
from fl_naf.data.streams import opened, plain_name, suffix_of
from fl_naf.data.tables import HEADER_WITHIN, find_header, read_parquet, read_table
from fl_naf.errors import InputError
from fl_naf.progress import task

_JSON_LINES = (".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(?:\[\s*)*\{\s*"')
_XML_START = re.compile(r"\s*<(?:\?xml|posts\b|comments\b|users\b)")
_PARQUET = b"PAR1"


def is_federated(path: Path) -> bool:
    """Whether `path` is an SQLite file, compressed or not."""
    if not path.is_file():
        return False
    with opened(path) as stream:
        return stream.peek(len(SQLITE)).startswith(SQLITE)


def read_database(path: Path, intake: Intake) -> None:
    """Read the federated data set, unpacking it first if it is compressed."""
    with intake.reading(path):
        with path.open("rb") as file:
            packed = file.read(len(SQLITE)) != SQLITE
        if packed:
            with (
                task("Unpacking", path.stat().st_size) as progress,
                opened(path, progress.advance) as stream,
                (path := intake.scratch / "unpacked.sqlite").open("wb") as target,
            ):
                shutil.copyfileobj(stream, target)
        read_federated(path, intake)


def read_files(paths: list[Path], intake: Intake) -> None:
    """Read files, folders and archives."""
    files = find_files(paths, intake)
    site_of = {file: _site(file, intake) for file in files} if len(files) > 1 else {}
    sites = Sites(site_of.values(), intake)
    if sites.several:
        for file, site in site_of.items():
            if site:
                _learn_accounts(file, site, sites, intake)
    posts = [site for file, site in site_of.items() if "posts.xml" in plain_name(file.path)]
    unplaced = not sites.several and None in site_of.values() and any(site_of.values())
    if (unplaced or len(set(posts)) < len(posts)) and not intake.options.one_site:
        intake.warn(
            "The user ids of several sources were taken as one site's. If they come from "
            "different sites, put each dump in a folder named after its site."
        )
    with task("Reading", sum(file.path.stat().st_size for file in files)) as progress:
        for file in files:
            with intake.reading(file.label):
                name = intake.name(str(file.relative)) if intake.options.unit_field else None
                rows = Rows(intake, name, sites.namer(site_of.get(file)))
                _read_file(file, intake, rows, progress.advance)
                rows.close()
    sites.warn()


@contextmanager
def _content(
    file: SourceFile, intake: Intake, advance: Callable[[int], None] = lambda _: None
) -> Iterator[tuple[str, Iterator[str]]]:
    """The file's format, and its text in chunks."""
    with opened(file.path, advance) as stream:
        head = stream.peek(512)[:512]
        if head.startswith(_PARQUET):
            yield "parquet", iter(())
            return
        if head[257:262] == b"ustar" or head.startswith(b"\x28\xb5\x2f\xfd"):
            raise InputError("Tar and zstd files are not read. Unpack it and give the result.")
        if head.startswith((b"%PDF", b"\xd0\xcf\x11\xe0", b"\x89PNG", SQLITE)):
            raise InputError("This is not a text file. Export it as CSV, JSON Lines or text.")
        with closing(decode(stream, intake.options.encoding, intake.warn)) as chunks:
            first = next(chunks, "")
            yield _format(first, suffix_of(file.path), intake), chain([first], chunks)


def _format(start: str, suffix: str, intake: Intake) -> str:
    if start.count("\0") > max(2, len(start) // 100):
        raise InputError("This is not a text file. Export it as CSV, JSON Lines or text.")
    if not start.strip() and len(start) < 1 << 16:
        return "empty"
    by_name = intake.options.unit_field in ("file", "folder") and not intake.options.text_field
    if suffix in (".html", ".htm") or (by_name and suffix in (*TEXT_SUFFIXES, "")):
        return "text"
    if suffix in (".json", *_JSON_LINES) or _JSON_START.match(start):
        return "json"
    if suffix == ".xml" or _XML_START.match(start):
        return "xml"
    if suffix == ".parquet":
        raise InputError("This is not a Parquet file, or it is damaged. Get it again.")
    lines = start.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]
    has_header = find_header(lines[:5], intake.options)
    if not has_header and is_pubmed(lines):
        return "pubmed"
    if suffix in (".txt", ""):
        # A table without a header is refused as one, not read as a single author's prose.
        filled = [line.strip() for line in lines if line.strip()]
        tabbed = len(filled) > 1 and all("\t" in line for line in filled[:-1])
        tabbed &= not intake.options.public
        return "table" if has_header or tabbed else "text"
    return "text" if suffix in TEXT_SUFFIXES else "table"


def _read_file(
    file: SourceFile, intake: Intake, rows: Rows, advance: Callable[[int], None]
) -> None:
    with _content(file, intake, advance) as (kind, chunks):
        if kind == "empty":
            intake.ignore("empty file")
        elif kind == "parquet":
            read_parquet(file.path, intake, rows)
            advance(file.path.stat().st_size)
        elif kind == "json":
            for item in json_items(chunks, intake, by_line=suffix_of(file.path) in _JSON_LINES):
                rows.add_item(item)
        elif kind == "xml":
            for table, row in xml_rows(chunks, intake):
                if table == "users":
                    break
                if f"{table}.xml" in OTHER_TABLES:
                    raise InputError("Only Posts.xml and Comments.xml hold a user's own text.")
                rows.add(tuple(row), tuple(row.values()))
        elif kind == "table":
            read_table(lines_of(chunks), intake, rows)
        elif kind == "pubmed":
            read_pubmed(lines_of(chunks), intake)
        elif intake.options.public and suffix_of(file.path) not in (".html", ".htm"):
            for chunk in chunks:
                intake.add(None, chunk)
        else:
            _read_text_file(file, joined(chunks), intake)


def _read_text_file(file: SourceFile, text: str, intake: Intake) -> None:
    """One record, whose unit is the file or the outermost folder inside the source."""
    asked, parts = key_of(intake.options.unit_field or "file"), file.relative.parts
    if asked not in ("file", "folder", "author") or intake.options.text_field:
        raise InputError(
            "This is plain text, with no header that names those fields. "
            "Its --unit-field can be `file` or `folder`."
        )
    by_folder = asked in ("folder", "author")
    if len(parts) > 1 and not intake.options.unit_field:
        intake.warn(
            "Each text file is one unit. If a folder holds one author's files, that author is "
            "several units: pass --unit-field folder."
        )
    what = "folder" if by_folder else "file"
    intake.unit_fields.setdefault(what, what)
    unit = (parts[0] if len(parts) > 1 else None) if by_folder else str(file.relative)
    is_html = suffix_of(file.path) in (".html", ".htm")
    intake.add(intake.name(unit), text, "auto" if is_html else "plain")


def _site(file: SourceFile, intake: Intake) -> str | None:
    """The Stack Exchange site that a dump's table or a page from the API comes from."""
    if not file.path.is_file():
        return None
    if suffix_of(file.path) == ".xml":
        return site_of_dump(file.path)
    if suffix_of(file.path) not in (".json", *_JSON_LINES):
        return None
    with intake.reading(file.label), _content(file, intake) as (_, chunks):
        items = islice(json_items(chunks, intake, by_line=False), 100)
        return next(filter(None, map(site_of_item, items)), None)


def _learn_accounts(file: SourceFile, site: str, sites: Sites, intake: Intake) -> None:
    with intake.reading(file.label), _content(file, intake) as (kind, chunks):
        if kind == "json":
            for item in json_items(chunks, intake, by_line=False):
                owner: Any = item.get("owner") if isinstance(item, dict) else None
                if isinstance(owner, dict):
                    sites.learn(site, owner.get("user_id"), owner.get("account_id"))
        elif kind == "xml":
            for table, row in xml_rows(chunks, intake):
                if table != "users":
                    break
                sites.learn(site, row.get("Id"), row.get("AccountId"))
