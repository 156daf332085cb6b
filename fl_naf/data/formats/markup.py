"""One record's HTML or Markdown to plain prose. Nothing here looks beyond that record."""

import html
import re
import unicodedata
from typing import Literal

from lxml import etree

from fl_naf.data.limits import MAX_HTML_DEPTH, MAX_RECORD, too_deep, too_long

Markup = Literal["plain", "title", "auto", "post", "markdown"]
"""`plain` is kept as it is, and `title` only has its entities decoded. `auto` is read as HTML if it
has HTML's tags. `post` is a Stack Exchange text: HTML if it has the tags, otherwise `markdown`."""

_BLOCKS = frozenset(
    ("p", "div", "li", "ul", "ol", "dl", "dt", "dd", "blockquote", "table", "tr", "hr", "title")
) | {f"h{level}" for level in range(1, 7)}
_NOT_PROSE = frozenset(("pre", "script", "style"))
_TAGS = "p|div|li|blockquote|table|h[1-6]|pre|code|a|b|i|em|strong|span|kbd|sub|sup|strike|html"
_HAS_TAGS = re.compile(rf"</(?:{_TAGS})>|<br ?/?>|^\s*<(?:p|pre|div|img)[ >]", re.IGNORECASE)
_ESCAPED_TWICE = re.compile(r"\s*&lt;(?:p|pre|div|blockquote|h[1-6]|ul|ol)(?:&gt;| )")
_LESS_THAN = re.compile(r"<(?!!--|[^<>]*>)")
_ENTITY = re.compile(r"&(?:#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z]{2,8});")
_FENCED = re.compile(r"^```.*?(?:^```|\Z)", re.MULTILINE | re.DOTALL)
_LINK = re.compile(r"\[([^\[\]]{1,300})\]\([^()\s]{1,2000}\)")
_CONTROL = re.compile("[\0-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\ufeff\ud800-\udfff]")
_LINE_END = re.compile("\r\n?|[\x0b\x0c\x85\u2028\u2029]")


def prose(text: str, markup: Markup) -> tuple[str, int]:
    """The prose in `text`, and how many code blocks were left out of it."""
    if len(text) > MAX_RECORD:
        raise too_long()
    text, blocks = _printable(text), 0
    if markup != "plain" and (markup in ("post", "markdown") or "<" in text or "&" in text):
        if _ESCAPED_TWICE.match(text):
            text = _unescape(text)
        if markup in ("auto", "post") and _HAS_TAGS.search(text):
            text, blocks = _from_html(text)
        elif markup in ("post", "markdown"):
            text, blocks = _FENCED.subn("\n", _unescape(text))
            text = _LINK.sub(r"\1", text).replace("`", "")
        else:
            text = _unescape(text)
        text = _printable(text)
    return text.strip(), blocks


def _printable(text: str) -> str:
    """`text` in composed form, with one kind of line end and no control characters."""
    if not text.replace("\n", "").isprintable():
        text = _CONTROL.sub("", _LINE_END.sub("\n", text))
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def _unescape(text: str) -> str:
    # html.unescape alone would also turn the "&copy" of "?a=1&copy=2" into a sign.
    return _ENTITY.sub(lambda match: html.unescape(match[0]), text)


class _Paragraphs:
    """A parser target that keeps text by paragraph."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.depth = self.hidden = self.code_blocks = 0

    def start(self, tag: str, _attributes: object) -> None:
        self.depth += 1
        if self.depth > MAX_HTML_DEPTH:
            raise too_deep(MAX_HTML_DEPTH)
        if tag in _NOT_PROSE:
            self.code_blocks += not self.hidden
            self.hidden += 1
        self._separate(tag)

    def end(self, tag: str) -> None:
        self.depth -= 1
        self.hidden -= tag in _NOT_PROSE
        self._separate(tag)

    def _separate(self, tag: str) -> None:
        if tag in _BLOCKS or tag in _NOT_PROSE:
            self.parts.append("\0")
        elif tag in ("br", "td", "th"):
            self.parts.append(" ")

    def data(self, text: str) -> None:
        if not self.hidden:
            self.parts.append(text)

    def close(self) -> tuple[str, int]:
        paragraphs = (" ".join(part.split()) for part in "".join(self.parts).split("\0"))
        return "\n\n".join(filter(None, paragraphs)), self.code_blocks


def _from_html(text: str) -> tuple[str, int]:
    parser = etree.HTMLParser(target=_Paragraphs(), encoding="utf-8", huge_tree=True)
    return etree.fromstring(_LESS_THAN.sub("&lt;", text).encode(), parser)
