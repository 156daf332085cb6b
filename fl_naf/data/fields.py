"""Rows with named fields: which field is the unit, and which is the text."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fl_naf.data.intake import Intake, Options, content_name, printable
from fl_naf.data.limits import MAX_DEPTH, too_deep
from fl_naf.data.markup import Markup
from fl_naf.errors import InputError

# In order of preference: an id is steadier than a name.
_UNIT_KEYS = (
    *("unit", "unitid", "owneruserid", "userid", "authorid", "clientid", "ownerid"),
    *("owner", "author", "user", "username", "authorname", "writer", "speaker"),
)
_TEXT_KEYS = ("body", "text", "bodymarkdown", "content", "message", "sentence", "comment", "title")
_INNER_KEYS = ("userid", "id", "login", "username", "name")
_USER_ID = frozenset(("owneruserid", "userid", "owner.userid"))
_POST_KEYS = ("commentid", "answerid", "questionid", "id", "postid")
_REPLY_KEYS = ("answers", "comments", "replies")
_PATIENCE = 10_000


@lru_cache(maxsize=4096)
def key_of(name: object) -> str:
    """A field's name without case, spaces and punctuation: `User ID` is `user_id`."""
    text = unicodedata.normalize("NFKC", str(name)).casefold().strip()
    return re.sub(r"[\W_]+", "", text) or text


@dataclass(frozen=True)
class Choice:
    """The fields that a row is read from. A field is every column that bears its name."""

    columns: dict[str, list[int]]
    unit: str | None
    inner: tuple[str, ...]
    texts: tuple[str, ...]
    whole: str | None
    """"post" or "file" if that is the unit, and no field; "nobody" if none is needed."""

    @property
    def complete(self) -> bool:
        """Whether both the unit and the text were found."""
        return bool((self.unit or self.whole) and self.texts)


def choose(names: Sequence[object], options: Options) -> Choice:
    """Match the caller's fields, or else the usual ones, to a row's field `names`."""
    columns: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        columns.setdefault(key_of(name), []).append(index)
    unit = next((key for key in _UNIT_KEYS if key in columns), None)
    inner: tuple[str, ...] = ()
    whole = None
    if options.unit_field:
        asked = key_of(options.unit_field)
        outer, *path = map(key_of, options.unit_field.split("."))
        if asked in columns:
            unit = asked
        elif outer in columns:
            unit, inner = outer, tuple(path)
        elif asked != "author":
            unit, whole = None, asked if asked in ("post", "file") else None
    if options.public and not unit:
        whole = "nobody"
    texts = tuple(key for key in _TEXT_KEYS if key in columns)[:1]
    if options.text_field:
        several = tuple(key for key in map(key_of, options.text_field.split(",")) if key in columns)
        texts = (key_of(options.text_field),) if key_of(options.text_field) in columns else several
    return Choice(columns, unit, inner, texts, whole)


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
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return str(value)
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


class Rows:
    """Reads the rows of one source into `intake`. Call `close` after the last.

    `file` names the unit if that is the file. `on_site` turns a user id into a name that is
    unique across sites.
    """

    def __init__(
        self, intake: Intake, file: str | None = None, on_site: Callable[[str], str] | None = None
    ) -> None:
        self._intake, self._file, self._on_site = intake, file, on_site
        self._choices: dict[tuple[object, ...], Choice] = {}
        self._seen: dict[object, None] = {}
        self._unit_key = self._first_site = ""
        self._count = 0
        self._has_unit = self._has_text = False

    def add_item(self, item: object, depth: int = 0) -> None:
        """Take a mapping, with any answers and comments inside it, or a (unit, text) pair."""
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(item, dict | Mapping):
            self.add(tuple(item), tuple(item.values()))
            for key in _REPLY_KEYS:
                if isinstance(replies := item.get(key), list):
                    self._add_replies(replies, depth + 1)
        elif isinstance(item, list | tuple) and len(item) == 2:
            self._intake.add(self._intake.name(item[0]), as_text(item[1]), "auto")
        elif item is None:
            self._intake.skip("empty record")
        else:
            raise InputError(
                f"A record must have named fields or be a (unit, text) pair; "
                f"this is a {type(item).__name__}."
            )

    def add(self, names: tuple[object, ...], values: Sequence[Any]) -> None:
        """Take one row."""
        choice = self._choices.get(names) or self._choose(names)
        self._count += 1
        if self._count == _PATIENCE:
            self.close()

        def field(key: str) -> Any:
            first, *others = choice.columns[key]
            if others and any(values[other] != values[first] for other in others):
                raise InputError(
                    f"The field {names[first]!r} is repeated, with different values. "
                    "Rename or remove one of them."
                )
            return values[first]

        text = "\n\n".join([as_text(field(key)) for key in choice.texts])
        title = as_text(field("title")) if self._has_own_title(choice, field) else ""
        if choice.whole == "file":
            unit = self._file
        elif choice.whole == "post":
            unit = self._post(choice, field) or content_name(title + text)
        else:
            unit = self._author(choice, field(choice.unit), names) if choice.unit else None
        if "site" in choice.columns:
            self._note_site(str(values[choice.columns["site"][0]]))
        self._intake.add(unit, text, _markup(choice), title=title)

    def close(self) -> None:
        """Refuse the source if none of its rows had a unit field, or none a text field."""
        if self._count and not (self._has_unit and self._has_text):
            self._intake.position = 0
            raise missing_field(self._seen, self._intake.options, has_unit=self._has_unit)
        asked = self._intake.options.text_field or ""
        found = set(map(key_of, self._seen))
        present = key_of(asked) in found or found.issuperset(map(key_of, asked.split(",")))
        if self._count and asked and not present:
            raise missing_field(self._seen, self._intake.options, has_unit=True)

    def _add_replies(self, replies: list[Any], depth: int) -> None:
        for reply in replies:
            names = tuple(reply) if isinstance(reply, Mapping) else ()
            if choose(names, self._intake.options).texts in ((), ("title",)):
                self._intake.ignore("reply listed without its text")
            else:
                self.add_item(reply, depth)

    def _choose(self, names: tuple[object, ...]) -> Choice:
        intake = self._intake
        choice = choose(names, intake.options)
        if choice.whole == "file" and self._file is None:
            raise InputError("These records come from no file. Choose another unit_field.")
        if len(self._choices) < 4096:
            self._choices[names] = choice
            self._seen.update(dict.fromkeys(names))
        self._has_unit |= bool(choice.unit or choice.whole)
        self._has_text |= bool(choice.texts)
        if choice.whole:
            intake.unit_fields.setdefault(choice.whole, choice.whole)
        for key in choice.texts:
            intake.text_fields.setdefault(key, printable(names[choice.columns[key][0]]).strip())
        for what, keys, asked in (
            ("unit", _UNIT_KEYS, intake.options.unit_field),
            ("text", ("body", "text", "content", "message"), intake.options.text_field),
        ):
            rivals = [key for key in keys if key in choice.columns]
            if len(rivals) > 1 and not asked:
                used, *others = (printable(names[choice.columns[key][0]]) for key in rivals)
                intake.warn(
                    f"The {what} was read from {used}, not {' or '.join(others)} "
                    f"(see --{what}-field)."
                )
        return choice

    def _author(self, choice: Choice, value: Any, names: tuple[object, ...]) -> str | None:
        key = str(choice.unit)
        path = list(choice.inner)
        while isinstance(value, dict) and (path or "." not in key):
            inside = {key_of(name): each for name, each in value.items()}
            step = path.pop(0) if path else next((k for k in _INNER_KEYS if k in inside), "")
            key, value = f"{key}.{step}", inside.get(step)
        unit = None if path else self._intake.name(value)
        if unit is None:
            return None
        if key != self._unit_key:
            self._note_field(key, names[choice.columns[str(choice.unit)][0]])
        return self._on_site(unit) if self._on_site and key in _USER_ID else unit

    def _note_field(self, key: str, name: object) -> None:
        if self._unit_key and not {key, self._unit_key} <= _USER_ID:
            raise InputError(
                f"This record names its author in {key}, and earlier ones in {self._unit_key}, "
                "so one author could become two units. Choose one field with --unit-field."
            )
        self._unit_key = key
        shown = printable(name).strip() + "".join(key.partition(".")[1:])
        self._intake.unit_fields.setdefault("userid" if key in _USER_ID else key, shown)

    def _post(self, choice: Choice, field: Callable[[str], Any]) -> str | None:
        key = next((key for key in _POST_KEYS if key in choice.columns), None)
        number = self._intake.name(field(key)) if key else None
        if number is None:
            return None
        # Stack Exchange numbers its comments apart from its posts.
        comment = key == "commentid" or (key == "id" and "postid" in choice.columns)
        if "type" in choice.columns and field("type") == "comment":
            comment = True
        name = f"{'comment' if comment else 'post'}:{number}"
        return self._on_site(name) if self._on_site else name

    def _has_own_title(self, choice: Choice, field: Callable[[str], Any]) -> bool:
        """Whether the row is a question. The title on an answer is by someone else."""
        columns = choice.columns
        if "title" not in columns or "title" in choice.texts or self._intake.options.text_field:
            return False
        for key in ("posttypeid", "posttype", "type"):
            if key in columns:
                return str(field(key)).strip().lower() in ("1", "1.0", "1,0", "question")
        return "questionid" in columns and "answerid" not in columns

    def _note_site(self, site: str) -> None:
        self._first_site = self._first_site or site
        if site != self._first_site:
            self._intake.warn(
                "One source holds several sites. If user ids are per site, one person may be "
                "several units: choose a field that is the same everywhere with --unit-field."
            )


def _markup(choice: Choice) -> Markup:
    if "body" in choice.texts:
        return "post"
    if "bodymarkdown" in choice.texts or ("text" in choice.texts and "postid" in choice.columns):
        return "markdown"
    return "auto"
