"""Which of a row's fields is the unit, and which is the text."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from fl_naf.data.records import Options, printable
from fl_naf.errors import InputError

# In order of preference: an id is steadier than a name.
UNIT_KEYS = (
    *("unit", "unitid", "owneruserid", "userid", "authorid", "clientid", "ownerid"),
    *("owner", "author", "user", "username", "authorname", "writer", "speaker"),
)
TEXT_KEYS = ("body", "text", "bodymarkdown", "content", "message", "sentence", "comment", "title")
_INNER_KEYS = ("userid", "id", "login", "username", "name")


@lru_cache(maxsize=4096)
def key_of(name: object) -> str:
    """A field's name without case, spaces and punctuation: `User ID` is `user_id`."""
    text = unicodedata.normalize("NFKC", str(name)).casefold().strip()
    return re.sub(r"[\W_]+", "", text) or text


def distinct(names: Iterable[str]) -> list[str]:
    """`names`, with spaces after a repeated one: it stays a field of its own, with the same key."""
    seen: dict[str, None] = {}
    for name in names:
        while name in seen:
            name += " "
        seen[name] = None
    return list(seen)


class Choice(NamedTuple):
    """The keys of the fields that a row is read from. `names` lists the fields with each key."""

    names: dict[str, list[Any]]
    unit: str | None
    inner: tuple[str, ...]
    texts: tuple[str, ...]
    whole: str | None
    """"post" or "file" if that is the unit, and no field; "nobody" if none is needed."""

    @property
    def complete(self) -> bool:
        """Whether both the unit and the text were found."""
        return bool((self.unit or self.whole) and self.texts)

    def shown(self, key: str) -> str:
        """The field's name as the source writes it."""
        return printable(self.names[key][0]).strip()

    def value(self, fields: Mapping[Any, Any], key: str) -> Any:
        """What the field with this key holds, or None if there is no such field."""
        names = self.names.get(key)
        if names and len(names) > 1 and any(fields[each] != fields[names[0]] for each in names):
            raise InputError(
                f"The field {names[0]!r} is repeated, with different values. "
                "Rename or remove one of them."
            )
        return names and fields[names[0]]

    def author(self, fields: Mapping[Any, Any]) -> tuple[str, Any]:
        """The path to the author, as in `owner.userid`, and what stands there."""
        key, path = str(self.unit), list(self.inner)
        value = self.value(fields, key)
        while isinstance(value, dict) and (path or "." not in key):
            inside = {key_of(name): each for name, each in value.items()}
            step = path.pop(0) if path else next((k for k in _INNER_KEYS if k in inside), "")
            key, value = f"{key}.{step}", inside.get(step)
        return key, None if path else value


@lru_cache(maxsize=1024)
def choose(fields: tuple[Any, ...], options: Options) -> Choice:
    """Match the caller's fields, or else the usual ones, to the names of a row's `fields`."""
    names: dict[str, list[Any]] = {}
    for name in fields:
        names.setdefault(key_of(name), []).append(name)
    unit, inner = next((key for key in UNIT_KEYS if key in names), None), list[str]()
    whole = "nobody" if options.public and not unit else None
    if options.unit_field:
        asked = key_of(options.unit_field)
        outer, *path = map(key_of, options.unit_field.split("."))
        if asked in names:
            unit = asked
        elif outer in names:
            unit, inner = outer, path
        elif asked != "author":
            unit, whole = None, asked if asked in ("post", "file") else None
    texts = tuple(key for key in TEXT_KEYS if key in names)[:1]
    if options.text_field:
        several = tuple(key for key in map(key_of, options.text_field.split(",")) if key in names)
        texts = (key_of(options.text_field),) if key_of(options.text_field) in names else several
    return Choice(names, unit, tuple(inner), texts, whole)


def missing_field(names: Iterable[object], options: Options, *, has_unit: bool) -> InputError:
    """The refusal of a source in which the unit or the text cannot be found."""
    what, asked = ("text", options.text_field) if has_unit else ("unit", options.unit_field)
    listed = ", ".join([printable(name)[:40] for name in names][:20])
    cause = f"There is no field {asked!r}" if asked else f"No field is recognised as the {what}"
    return InputError(f"{cause}. The fields are: {listed}. Choose one with --{what}-field.")


def as_text(value: object, depth: int = 0) -> str:
    """The text in a field, which may be empty, a number, or a list of paragraphs."""
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, int | float):
        return (
            "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
        )
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise InputError("The text is bytes that are not UTF-8. Decode it first.") from None
    if isinstance(value, list | tuple) and depth == 0:
        return "\n\n".join(as_text(part, 1) for part in value)
    raise InputError(
        f"The text is a {type(value).__name__}, not a string. Choose a field with --text-field."
    )
