"""One name for a unit, however a file spells it.

Two authors under one name are still protected, as one unit. One author under two names is not.
So wherever two spellings might be one author, they get one name. A name follows from the value
alone, never from other records.
"""

import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from uuid import UUID

from fl_naf.errors import InputError

MAX_NAME = 1000
_NOBODY = frozenset(
    ("", "-", "NaN", "nan", "NULL", "null", "None", "NA", "N/A", "n/a", "#N/A", "<NA>", "\\N")
) | {"[deleted]"}
_INVISIBLE = re.compile("[\0-\x08\x0e-\x1b\x7f\xad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")
_PLAIN = re.compile(r"[1-9][0-9]{0,99}|[A-Za-z][A-Za-z0-9_@.-]{0,99}")
_QUOTED = re.compile(r"""=?"(.*)"|'(.*?)'?""")
_WHOLE = re.compile(r"([+-]?)(\d+)(?:[.,](?:0{1,2}|0{4,}))?")
_GROUPED = re.compile(r"([+-]?)([1-9]\d{0,2}([,.' ’])\d{3}(?:\3\d{3})*)(?:(?!\3)[.,]0+)?")
_THREE_ZEROS = re.compile(r"([+-]?)(\d+)[.,]000")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+)[eE]\+?|[eE]\+)(\d{1,3})")
_REMEDY = "Export the ids again, as text or whole numbers."


def unit_name(value: object) -> str | None:
    """The name of the unit that `value` stands for, or None if it names no single author."""
    if type(value) is str:
        name = value.lower() if _PLAIN.fullmatch(value) else _from_text(value)
        name = "" if value in _NOBODY else name
    elif value is None:
        return None
    elif isinstance(value, Integral) and not isinstance(value, bool):
        name = str(int(value))
    elif isinstance(value, Real | Decimal) and not isinstance(value, bool):
        name = _from_fraction(value)
    elif isinstance(value, str | UUID):
        name = _from_text(str(value))
    elif isinstance(value, bytes):
        name = _from_text(value.decode(errors="backslashreplace"))
    elif isinstance(value, list | tuple):
        names = {unit_name(each) for each in value}
        return names.pop() if len(names) == 1 else None
    elif hasattr(value, "isoformat"):
        name = _from_text(value.isoformat())
    else:
        raise InputError(
            f"A unit must be text or a number, not a {type(value).__name__}. Check --unit-field."
        )
    return None if name in ("", "-1") else name


def _from_fraction(value: Real | Decimal) -> str:
    number = float(value)
    if not math.isfinite(number):
        return ""
    if not number.is_integer():
        return _from_text(str(value))
    if isinstance(value, Decimal):
        return str(int(value))
    if abs(number) >= 2 ** (24 if getattr(value, "itemsize", 8) < 8 else 53):
        raise InputError(f"The id {value} is a floating-point number that lost digits. {_REMEDY}")
    return str(int(number))


def _from_text(text: str) -> str:
    if len(text) > MAX_NAME:
        raise InputError(f"A unit's name is over {MAX_NAME:,} characters. Check --unit-field.")
    text = text.encode(errors="backslashreplace").decode()
    for code_page in ("cp1252", "cp1250"):  # UTF-8 that was read as one of Windows' encodings
        with suppress(UnicodeError):
            text = text.encode(code_page).decode()
    text = " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).split())
    if quoted := _QUOTED.fullmatch(text):
        text = (quoted[1] or quoted[2] or "").strip()
    if text in _NOBODY:
        return ""
    number = text.replace("−", "-")
    if match := _WHOLE.fullmatch(number):
        return str(int(match[1] + match[2]))
    if match := _GROUPED.fullmatch(number):
        if match[3] == "." and _THREE_ZEROS.fullmatch(number):
            whole = number[:-4]
            raise InputError(f"The id {text} could be {whole} or {whole}000. {_REMEDY}")
        return str(int(match[1] + match[2].replace(match[3], "")))
    if match := _THREE_ZEROS.fullmatch(number):
        return str(int(match[1] + match[2]))
    if match := _SCIENTIFIC.fullmatch(number):
        if len(match[1] or "") < int(match[2]):
            raise InputError(f"The id {text} was rounded, as spreadsheets do. {_REMEDY}")
        return _from_fraction(Decimal(number.replace(",", ".")))
    return unicodedata.normalize("NFKC", text.replace("’", "'").casefold())
