"""What a row's other fields say about a forum post, by Stack Exchange's conventions."""

from collections.abc import Mapping
from typing import Any

from fl_naf.data.formats.fields import Choice, as_text
from fl_naf.data.formats.markup import Markup
from fl_naf.data.names import unit_name

USER_ID = frozenset(("owneruserid", "userid", "owner.userid"))
"""The keys under which dumps, exports and the API hold the same user id."""
_POST_KEYS = ("commentid", "answerid", "questionid", "id", "postid")


def own_title(fields: Mapping[Any, Any], choice: Choice) -> str:
    """A question's title. The title on an answer is by someone else."""
    if "title" not in choice.names or "title" in choice.texts:
        return ""
    kind = _kind(fields, choice)
    own = kind in ("1", "question") if kind else _post_key(choice) == "questionid"
    return as_text(choice.value(fields, "title")) if own else ""


def post_name(fields: Mapping[Any, Any], choice: Choice) -> str | None:
    """The name of the post as a unit. Comments are numbered apart from posts."""
    key = _post_key(choice)
    comment = key == "commentid" or (key == "id" and "postid" in choice.names)
    number = unit_name(choice.value(fields, key))
    kind = "comment" if comment or _kind(fields, choice) == "comment" else "post"
    return number and f"{kind}:{number}"


def markup_of(choice: Choice) -> Markup:
    """How the chosen text is written."""
    if "body" in choice.texts:
        return "post"
    comment = "text" in choice.texts and "postid" in choice.names
    return "markdown" if comment or "bodymarkdown" in choice.texts else "auto"


def _post_key(choice: Choice) -> str:
    return next((key for key in _POST_KEYS if key in choice.names), "")


def _kind(fields: Mapping[Any, Any], choice: Choice) -> str:
    for key in ("posttypeid", "posttype", "type"):
        if key in choice.names:
            kind = str(choice.value(fields, key)).strip().lower()
            return kind.removesuffix(".0").removesuffix(",0") or "unknown"
    return ""
