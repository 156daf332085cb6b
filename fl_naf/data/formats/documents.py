"""JSON, JSON Lines and XML to nested values."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lxml import etree

from fl_naf.data.formats.fields import distinct
from fl_naf.data.limits import MAX_DEPTH, MAX_DOCUMENT, MAX_RECORD, too_deep, too_long
from fl_naf.data.sources.streams import joined, lines_of
from fl_naf.errors import InputError

_FILLED = re.compile(r"\S")
_DECLARATION = re.compile(r"\A(\s*)<\?xml[^>\n]*\?>")
# Dumps hold references to control characters, which XML 1.0 forbids.
_CONTROL = re.compile(r"&#x0*(?:[0-8bcef]|1[0-9a-f]);", re.IGNORECASE)


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) == len(pairs):
        return fields
    return dict(zip(distinct(name for name, _ in pairs), (v for _, v in pairs), strict=True))


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_fields)


def json_values(chunks: Iterable[str], *, by_line: bool = False) -> Iterator[tuple[int, Any]]:
    """Each value in JSON or JSON Lines, after the number of its first line.

    `by_line` says that the file's name promises JSON Lines, so no line may exceed one record.
    """
    lines, first = lines_of(chunks, MAX_RECORD if by_line else MAX_DOCUMENT), True
    for number, line in enumerate(lines, 1):
        try:
            try:
                values = list(_values(line, number))
            except json.JSONDecodeError as error:
                if not first or error.pos < len(line.rstrip()):
                    raise
                values = list(_values(joined(chain([line], lines), MAX_DOCUMENT), number))
        except json.JSONDecodeError as error:
            raise InputError(
                f"line {number + error.lineno - 1}: This is not valid JSON ({error.msg}, column "
                f"{error.colno}). Repair it."
            ) from error
        except RecursionError:
            raise too_deep() from None
        except InputError:
            raise
        except ValueError:
            raise InputError(f"line {number}: A number is too long. Put it in quotes.") from None
        first = first and not values
        yield from values


def _values(text: str, line: int) -> Iterator[tuple[int, Any]]:
    text, start, end = text.rstrip(), 0, 0
    while filled := _FILLED.search(text, end):
        line, start = line + text.count("\n", start, filled.start()), filled.start()
        value, end = _DECODER.raw_decode(text, start)
        level = [value]
        for _ in range(MAX_DEPTH if text.count("[", start, end) > MAX_DEPTH else 0):
            level = [inner for e in level if type(e) is dict for inner in e.values()] + [
                inner for e in level if type(e) is list for inner in e
            ]
        if level != [value] and any(isinstance(each, dict | list) for each in level):
            raise too_deep()
        yield line, value


def xml_values(chunks: Iterable[str]) -> Iterator[tuple[str, int, Any]]:
    """The root's name, and the line and the fields of each of its children.

    A document type declaration is refused, so no entity is ever expanded into a record.
    """
    parser = etree.XMLPullParser(
        ["start"], encoding="utf-8", resolve_entities=False, remove_comments=True, remove_pis=True,
        huge_tree=True,
    )  # fmt: skip
    root, held = None, 0
    try:
        for index, chunk in enumerate(chain(chunks, [None])):
            text = _CONTROL.sub("", chunk or "")
            if chunk is None:
                parser.close()
            else:
                parser.feed((text if index else _DECLARATION.sub(r"\1", text)).encode())
            for _, element in parser.read_events():
                root = element if root is None else root
            if root is not None and root.getroottree().docinfo.doctype:
                raise InputError("The XML has a DOCTYPE, which could define entities. Remove it.")
            # The last child may not be whole yet.
            whole = [] if root is None else root[: None if chunk is None else -1]
            if (held := 0 if whole else held + len(text)) > MAX_RECORD:
                raise too_long()
            for element in whole:
                yield _name(root).lower(), element.sourceline, _element(element)
                element.getparent().remove(element)
    except etree.XMLSyntaxError as error:
        if "depth" in error.msg:
            raise too_deep() from error
        raise InputError(
            f"line {error.lineno}: The XML is malformed ({error.msg}). Repair it, or get it again."
        ) from error


def _name(element: Any) -> str:
    return element.tag.rpartition("}")[2]


def _element(element: Any) -> dict[str, Any]:
    pairs = element.items() + [(_name(child), "".join(child.itertext())) for child in element]
    if element.text and element.text.strip():
        pairs.append(("text", element.text.strip()))
    if len(element) and element.xpath("*" + "/*" * (MAX_DEPTH - 2)):
        raise too_deep()
    return _fields(pairs)
