"""Mail and chat logs: plain text that is by many authors, and says which part is whose."""

import email
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from email.message import Message
from email.utils import getaddresses
from itertools import chain

from lxml import etree

from fl_naf.data.formats.markup import prose
from fl_naf.data.formats.rows import Row, Rows
from fl_naf.data.limits import MAX_DOCUMENT, MAX_RECORD, too_long
from fl_naf.data.records import Note
from fl_naf.data.sources.streams import decode, encoding_of, lines_of

_ENVELOPE = re.compile(r"From \S.* \d\d?:\d\d.* \d{4}\b")
_HEADERS = re.compile(r"\s*(?:From .*\n)?((?:[\w-]+:.*\n(?:[ \t].*\n)*){2,})")
_QUOTED = re.compile(
    r"^(?:-+ ?(?:Original|Forwarded|next part).*|Begin forwarded message:|_{20,}|-- "
    r"|From: .*\n(?:Sent|Date|To): .*)$[\s\S]*"  # all that follows is another's, or a signature
    r"|^(?:On .{5,200}\n)?.{0,300}\b(?:wrote|writes|schrieb|a écrit|escribió)\b.{0,99}:[ \t]*$"
    r"(?=\s*^[ \t]*>|\s*\Z)|^[ \t]*>(?!From ).*",
    re.MULTILINE | re.IGNORECASE,
)
_TIME = (
    r"(?:\u200e|\x1b\[[\d;]*m)*\[?(?:\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[T,\s]+\d\d?[:.]|\d\d?:)\d\d[\d.:+Z]*"
    r"(?:\s?[AaPp]\.?[Mm]\.?)?\]?\s+(?:[-–—]\s)?"
)
_NICK, _NAME = r"<[@+ ]?(?P<nick>[^\s<>]{1,40})>\s", r"(?P<name>[^:\n\s][^:\n]{0,39}):\s"
CHAT = re.compile(rf"(?P<time>{_TIME})?(?:{_NICK}|(?(time)(?:{_NAME})?|(?!)))")
"""The start of a line with a time, a `<nick>` or both. After a time, `Name:` is the speaker."""
TRANSCRIPT = re.compile(_NAME)


def is_mail(start: str) -> bool:
    """Whether a text that starts so is a message or an mbox of them."""
    headers = _HEADERS.match(start[:100_000])
    names = set(re.findall(r"(?m)^[\w-]+", headers[1].lower())) if headers else set()
    return "from" in names and bool(names & {"date", "subject", "message-id", "to"})


def mail_rows(stream: io.BufferedReader, encoding: str, stated: str | None) -> Rows:
    """Each message's sender, and its text without what it quotes.

    Each message may have an encoding of its own, so the file's bytes are kept, as Latin-1.
    """
    is_wide = encoding.startswith(("utf-16", "utf-32", "utf-8-sig"))
    lines = lines_of(decode(stream, encoding if is_wide else "latin-1"))
    for first, text in _messages(lines, _ENVELOPE, MAX_DOCUMENT):
        message = email.message_from_bytes(text.lstrip().encode("utf-8" if is_wide else "latin-1"))
        text, quotes = _QUOTED.subn("", _body(message, stated).replace("\r\n", "\n"))
        yield Note("ignored", "quoted line or signature in mail", quotes)
        yield Row({"sender": _senders(message), "text": text.replace("\n>From ", "\nFrom ")}, first)


def _messages(
    lines: Iterable[str], start: re.Pattern[str], limit: int
) -> Iterator[tuple[int, str]]:
    """The first line's number and the text of each stretch that begins with `start`."""
    text, first = io.StringIO(), 1
    for number, line in enumerate(chain(lines, [""]), 1):
        if not line or start.match(line[:500]):
            if text.getvalue().strip():
                yield first, text.getvalue()
            text, first = io.StringIO(), number
        if text.tell() + text.write(line) > limit:
            raise too_long(limit)


def _senders(message: Message) -> list[str]:
    """Archives write `ann at example.org`, and lists put their own address after "Ann via"."""
    sender = str(message["X-Original-From"] or message["From"] or "")
    sender = str(message["Reply-To"] or "") if " via " in sender else sender
    sender = sender if "@" in sender else sender.replace(" at ", "@", 1)
    return re.findall(r"<([^<>\s]+@[^<>\s]+)>", sender) or (
        [address for _, address in getaddresses([sender]) if "@" in address] or [sender]
    )


def _body(message: Message, encoding: str | None) -> str:
    inline = [part for part in _parts(message) if part.get_content_disposition() != "attachment"]
    for kind in ("text/plain", "text/html"):
        for part in (part for part in inline if part.get_content_type() == kind):
            content = bytes(part.get_payload(decode=True))
            try:
                text = content.decode(part.get_content_charset() or encoding or "")
            except (LookupError, ValueError):
                text = content.decode(encoding_of(content), "replace")
            if kind == "text/plain" or (page := etree.HTML(f"<div>{text}")) is None:
                return text
            etree.strip_elements(page, "blockquote", with_tail=False)
            return prose(etree.tostring(page, encoding=str), "auto")[0]
    return ""


def _parts(message: Message) -> Iterator[Message]:
    """Unlike `walk`, this stays out of an enclosed message, which is someone else's."""
    if message.get_content_maintype() == "multipart" and message.is_multipart():
        yield from chain.from_iterable(map(_parts, message.get_payload()))  # type: ignore[arg-type]
    yield message


def chat_layout(lines: Sequence[str]) -> re.Pattern[str] | None:
    """`CHAT` or `TRANSCRIPT`, if enough of the filled `lines` start with a speaker in that way."""
    for layout, share in ((CHAT, 0.2), (TRANSCRIPT, 0.5)):
        speakers = [name for line in lines if (name := _speaker(layout.match(line)))]
        recurring = (
            layout is CHAT or len(set(speakers)) < len(speakers) or len(speakers) == len(lines)
        )
        if len(set(speakers)) > 1 and len(speakers) >= share * len(lines) and recurring:
            return layout
    return None


def chat_rows(lines: Iterable[str], layout: re.Pattern[str]) -> Rows:
    """Each message's speaker and text. A line that starts no message continues the last."""
    for first, text in _messages(lines, layout, MAX_RECORD):
        start = layout.match(text)
        yield Row({"speaker": _speaker(start), "text": text[start.end() if start else 0 :]}, first)


def _speaker(start: re.Match[str] | None) -> str | None:
    return start and (start["name"] or start.groupdict().get("nick"))
