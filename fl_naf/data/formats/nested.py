"""The rows in nested values: wherever objects with an author and a text are, at any depth."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fl_naf.data.formats.fields import UNIT_KEYS, as_text, choose, key_of, prose_size
from fl_naf.data.formats.markup import prose
from fl_naf.data.formats.rows import Envelope, Row, Rows
from fl_naf.data.limits import MAX_DEPTH, too_deep
from fl_naf.data.names import unit_name
from fl_naf.data.records import NoRecords, Note, Options, Record
from fl_naf.errors import InputError

_Found = Iterator[Mapping[Any, Any] | Record | Note]
_NESTED = (dict, list, tuple)
_PREVIEWS = ("attachments", "embeds")
"""Fields in which chat exports keep previews of links, with those pages' authors."""


def nested_rows(
    values: Iterable[tuple[int, Any]], options: Options, counting: str, *, listed: bool = True
) -> Rows:
    """The rows in numbered `values`. `listed` says that each value is one of many."""
    search = _Search(options)
    for number, value in values:
        try:
            for index, found in enumerate(search.top(value, listed), 1):
                if isinstance(found, Record | Note):
                    yield found
                elif index == 1:
                    yield Row(found, number, counting)
                else:
                    yield Row(found, index, f"{counting} {number}, record")
        except InputError as error:
            raise type(error)(f"{counting} {number}: {error}") from error


def transposed(columns: Mapping[Any, Any], options: Options) -> list[dict[Any, Any]]:
    """The rows of a table that is stored by column, as pandas does; none if this is no such."""
    shapes = {tuple(c) if type(c) is dict else type(c) is list and len(c) for c in columns.values()}
    if len(shapes) != 1 or not any(shapes) or not choose(tuple(columns), options).complete:
        return []
    cells = (c.values() if type(c) is dict else c for c in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]


class _Search:
    def __init__(self, options: Options) -> None:
        self._options, self._started = options, False
        self._header: Sequence[Any] = ()

    def top(self, value: Any, listed: bool, depth: int = 0) -> _Found:
        """What a value holds that stands in no object. Only here is an array a row or a pair."""
        first, self._started = not self._started, True
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(value, dict | Mapping):
            yield from self._by_key(value) or self._object(value, False, listed, 0)
        elif isinstance(value, Note) or value is None:
            yield value or Note("skipped", "empty record")
        elif isinstance(value, list) and all(isinstance(e, dict | list | None) for e in value[:1]):
            self._started = not first
            for each in value:
                yield from self.top(each, True, depth + 1)
        elif isinstance(value, list | tuple) and first and self._names(value):
            self._header = value
        elif isinstance(value, list | tuple) and (self._header or self._options.by_number):
            yield _named(self._header, value)
        elif isinstance(value, list | tuple) and len(value) == 2:
            yield Record(unit_name(value[0]), *prose(as_text(value[1]), "auto"), spelling=value[0])
        else:
            raise (NoRecords if first else InputError)(
                "A record must have named fields, be a (unit, text) pair, or be a row whose "
                f"columns you give by number; this is a {type(value).__name__}."
            )

    def _within(self, value: Any, inside: bool, depth: int, header: Sequence[Any] = ()) -> _Found:
        """What a field holds. `inside` an author's object, a record must name its own author."""
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(value, dict):
            yield from self._object(value, inside, False, depth)
        elif (
            value
            and all(type(each) is list for each in value)
            and (header or self._names(value[0]))
        ):
            yield from (_named(header or value[0], row) for row in value[0 if header else 1 :])
        else:
            objects = (choose(tuple(each), self._options) for each in value if type(each) is dict)
            listed = not inside or any(choice.has_author for choice in objects)
            for each in value:
                if isinstance(each, dict):
                    yield from self._object(each, inside, listed, depth + 1)
                elif isinstance(each, _NESTED):
                    yield from self._within(each, inside, depth + 1)

    def _object(self, fields: Mapping[Any, Any], inside: bool, listed: bool, depth: int) -> _Found:
        held: dict[Any, Any] = {k: v for k, v in fields.items() if isinstance(v, _NESTED)}
        if not held and not depth:
            yield fields
            return
        if rows := held and not listed and transposed(fields, self._options):
            yield from rows
            return
        choice, inner = choose(tuple(fields), self._options), {}
        header = next(filter(None, map(self._names, held.values())), ())
        for name, value in held.items():
            if self._keys_are_users(value, held):
                inner[name] = list(self._keyed(value))
            elif key_of(name) not in (choice.unit, *_PREVIEWS) and not self._names(value):
                inner[name] = list(
                    self._within(value, inside or choice.has_author, depth + 1, header)
                )
        found = [each for rows in inner.values() for each in rows]
        own = {name: value for name, value in fields.items() if not inner.get(name)}
        choice = choose(tuple(own), self._options)
        others = (choose(tuple(row), self._options) for row in found if type(row) is dict)
        units = {other.unit for other in others if other.complete}
        # A title on a reply is the asker's, and that of a whole forum is no post.
        titled = choice.texts == ("title",) and (inside or (units and choice.unit not in units))
        if titled or (units and not (choice.texts and (choice.has_author or depth))):
            if choice.texts or prose_size(own):
                yield Envelope(own)
        elif listed or not depth or (choice.complete and (choice.has_author or not inside)):
            yield own
        elif found:
            yield Envelope(own)
        yield from found

    def _names(self, value: Any) -> list[Any]:
        """The columns that `value` lists, if an author and a text are among them."""
        if not isinstance(value, list | tuple) or len(value) > 1000:
            return []
        names = [each.get("name") if type(each) is dict else each for each in value]
        short = all(type(name) is str and len(name) < 200 for name in names)
        usable = short and not self._options.by_number
        return names if usable and choose(tuple(names), self._options).complete else []

    def _keys_are_users(self, value: Any, beside: Mapping[Any, Any]) -> bool:
        """Whether a field such as `users` lists the keys of `value`, as in LEAF's data sets."""
        lists = (v for name, v in beside.items() if key_of(name).removesuffix("s") in UNIT_KEYS)
        return type(value) is dict and any(
            type(users) is list and set(map(str, users)) == value.keys() for users in lists
        )

    def _by_key(self, value: Any) -> _Found | None:
        """The records under the keys that `--unit-field key` or `data.key` points to."""
        *path, last = (self._options.unit_field or "").split(".")
        if last != "key":
            return None
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        keyed = isinstance(value, dict) and "key" not in value
        return (
            self._keyed(value) if keyed and not choose(tuple(value), self._options).texts else None
        )

    def _keyed(self, users: Mapping[Any, Any]) -> _Found:
        unit, text = self._options.unit_field or "user", self._options.text_field or "text"
        for user, held in users.items():
            held = held.get("x", held) if isinstance(held, dict) else held
            for each in held if isinstance(held, list) else [held]:
                if type(each) is list:  # LEAF's chunks of tokens, or a tweet's cells, text last
                    cells = [c for part in each for c in (part if type(part) is list else [part])]
                    each = [cell for cell in cells if cell not in ("<BOS>", "<EOS>", "<PAD>")]
                    each = each[-1] if any(type(c) is str and " " in c for c in each) else each
                yield {unit: user, **each} if isinstance(each, dict) else {unit: user, text: each}


def _named(header: Sequence[Any], cells: Sequence[Any]) -> dict[Any, Any]:
    if header and len(cells) > len(header):
        raise InputError(f"A row has {len(cells)} cells and the header {len(header)}. Repair it.")
    return dict(zip(header or map(str, range(1, len(cells) + 1)), cells, strict=False))
