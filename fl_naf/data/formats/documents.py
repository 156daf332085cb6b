"""JSON, JSON Lines and XML to nested values."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lxml import etree

from fl_naf.data.formats.fields import choose, distinct
from fl_naf.data.limits import MAX_DEPTH, MAX_DOCUMENT, MAX_RECORD, too_deep, too_long
from fl_naf.data.records import Options
from fl_naf.data.sources.streams import joined, lines_of
from fl_naf.errors import InputError

_INLINE = ("p", "br", "div", "ul", "ol", "a", "b", "i", "em", "strong", "code", "span")
_STYLING = {"href", "class", "style", "rel", "title"}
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
        yield line, value


def xml_values(chunks: Iterable[str], options: Options) -> Iterator[tuple[str, int, Any]]:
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
            if (held := 0 if whole else held + len(text)) > MAX_DOCUMENT:
                raise too_long(MAX_DOCUMENT)
            for element in whole:
                yield _name(root).lower(), element.sourceline, _element(element, options)
                element.getparent().remove(element)
    except etree.XMLSyntaxError as error:
        if "depth" in error.msg:
            raise too_deep() from error
        raise InputError(
            f"line {error.lineno}: The XML is malformed ({error.msg}). Repair it, or get it again."
        ) from error


def _name(element: Any) -> str:
    return element.tag.rpartition("}")[2]


def _element(element: Any, options: Options, depth: int = 2) -> dict[str, Any]:
    """Its attributes, its children by name, and its own text. A repeated child is a list."""
    if depth > MAX_DEPTH:
        raise too_deep()
    fields, children = dict(element.items()), dict[str, list[Any]]()
    if _is_text(element) and (depth > 2 or not len(element)):
        return {"text": _text(element)} | fields
    for child in element:
        is_text = _is_text(child) and not choose(tuple(child.keys()), options).unit
        value = _text(child) if is_text else _element(child, options, depth + 1) or None
        children.setdefault(_name(child), []).append(value)
    own = "".join([element.text or "", *(child.tail or "" for child in element)]).strip()
    held = [(name, each if each[1:] else each[0]) for name, each in children.items()]
    return _fields([*fields.items(), *held, *[("text", own)] * bool(own)]) if held else fields


def _is_text(element: Any) -> bool:
    if not len(element):
        return bool(element.text and element.text.strip())
    return all(_name(child) in _INLINE and set(child.keys()) <= _STYLING for child in element)


def _text(element: Any) -> str:
    for block in element.iter("{*}p", "{*}br", "{*}li", "{*}div"):
        block.tail = "\n\n" + (block.tail or "")
    return "".join(element.itertext()).strip()
