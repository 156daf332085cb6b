"""What a row's other fields say about a forum post, by Stack Exchange's conventions."""

from collections.abc import Mapping
from typing import Any

from fl_naf.data.formats.fields import Choice, as_text
from fl_naf.data.formats.markup import Markup
from fl_naf.data.names import unit_name

USER_ID = frozenset(("owneruserid", "userid", "owner.userid"))
"""The keys under which dumps, exports and the API hold the same user id."""
_WIKI_TYPES = ("3", "4", "5", "7", "8")
_POST_KEYS = ("commentid", "answerid", "questionid", "id", "postid")


def why_left_out(fields: Mapping[Any, Any], choice: Choice, text: str) -> str | None:
    """Why the post cannot count as its owner's text, if it cannot."""
    if text in ("[deleted]", "[removed]") or _has(fields, choice, "deletiondate"):
        return "deleted post"
    is_tag_wiki = "posttypeid" in choice.names and _kind(fields, choice) in _WIKI_TYPES
    if choice.unit and (is_tag_wiki or _has(fields, choice, "communityowneddate")):
        return "wiki, which has many authors"
    return None


def edited_by_another(fields: Mapping[Any, Any], choice: Choice, author: str) -> bool:
    """Whether someone else made the last edit. The sources name no earlier editor."""
    editor = choice.value(fields, "lasteditoruserid") or choice.value(fields, "lasteditor")
    editor = unit_name(editor.get("user_id") if isinstance(editor, dict) else editor)
    return editor != author if editor else _has(fields, choice, "lasteditordisplayname")


def own_title(fields: Mapping[Any, Any], choice: Choice) -> str:
    """A question's title. The title on an answer is by someone else."""
    if "title" not in choice.names or "title" in choice.texts:
        return ""
    kind = _kind(fields, choice)
    own = kind in ("1", "question") if kind else _post_key(choice) == "questionid"
    own |= "selftext" in choice.texts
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
    return "markdown" if comment or {"bodymarkdown", "selftext"} & {*choice.texts} else "auto"


def _has(fields: Mapping[Any, Any], choice: Choice, key: str) -> bool:
    value = choice.value(fields, key)
    return value is not None and str(value).strip().lower() not in ("", "null", "nan", "na", "nat")


def _post_key(choice: Choice) -> str:
    return next((key for key in _POST_KEYS if key in choice.names), "")


def _kind(fields: Mapping[Any, Any], choice: Choice) -> str:
    for key in ("posttypeid", "posttype", "type"):
        if key in choice.names:
            kind = str(choice.value(fields, key)).strip().lower()
            return kind.removesuffix(".0").removesuffix(",0") or "unknown"
    return ""
