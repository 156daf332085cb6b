"""The rows in a nested value, such as a JSON document."""

from collections.abc import Mapping
from typing import Any

from fl_naf.data.formats.fields import as_text, choose
from fl_naf.data.formats.markup import prose
from fl_naf.data.formats.rows import Row, Rows
from fl_naf.data.limits import MAX_DEPTH, too_deep
from fl_naf.data.names import unit_name
from fl_naf.data.records import Note, Options, Record
from fl_naf.errors import InputError


def rows_in(value: Any, options: Options, number: int, counting: str, depth: int = 0) -> Rows:
    """The value itself with its replies, its elements, or those of the array that it wraps."""
    if depth > MAX_DEPTH:
        raise too_deep()
    inner: list[Any] = []
    if isinstance(value, dict | Mapping):
        choice = choose(tuple(value), options)
        arrays: list[Any] = [
            v for v in value.values() if type(v) is list and v and type(v[0]) is dict
        ]
        if choice.unit or choice.texts not in ((), ("title",)) or not arrays:
            yield Row(value, number, counting)
            arrays = [value.get(key) for key in ("answers", "comments", "replies")]
            for reply in (reply for array in arrays if type(array) is list for reply in array):
                names = tuple(reply) if isinstance(reply, Mapping) else ()
                if choose(names, options).texts in ((), ("title",)):
                    yield Note("ignored", "reply listed without its text")
                else:
                    inner.append(reply)
        else:
            inner = arrays
    elif isinstance(value, list) and all(isinstance(e, dict | list | None) for e in value[:1]):
        inner = value
    elif isinstance(value, list | tuple) and len(value) == 2:
        yield Record(unit_name(value[0]), *prose(as_text(value[1]), "auto"), spelling=value[0])
    elif value is None:
        yield Note("skipped", "empty record")
    else:
        raise InputError(
            "A record must have named fields or be a (unit, text) pair; "
            f"this is a {type(value).__name__}."
        )
    for each in inner:
        yield from rows_in(each, options, number, counting, depth + 1)


def numbered_rows(value: Any, options: Options, number: int, counting: str = "line") -> Rows:
    """`rows_in(value)`, with the place in front of any refusal."""
    try:
        yield from rows_in(value, options, number, counting)
    except InputError as error:
        raise InputError(f"{counting} {number}: {error}") from error
