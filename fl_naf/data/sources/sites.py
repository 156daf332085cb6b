"""Stack Exchange sites, whose user ids are per site and whose account ids are not."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fl_naf.data.names import unit_name
from fl_naf.data.records import printable
from fl_naf.data.sources.download import SITE
from fl_naf.data.sources.streams import plain_name

DUMP_TABLES = ("posts.xml", "comments.xml", "users.xml")
OTHER_TABLES = ("badges.xml", "posthistory.xml", "postlinks.xml", "tags.xml", "votes.xml")
_HOST = re.compile(r"https?://([^/]+)/")


def site_named(name: str) -> str:
    """The site that a folder, archive or host stands for: `ai` for `ai.stackexchange.com.7z`.

    A site's meta has the same user ids as the site, so it gets the same name.
    """
    name = name.lower()
    if found := SITE.search(name):
        name = found[0]
    name = re.sub(r"\.(?:7z|zip)$| \(\d+\)", "", name)
    name = re.sub(r"(?:\.stackexchange)?(?:\.com|\.net)?$", "", name, count=1)
    return printable(".".join(part for part in name.split(".") if part != "meta") or name)


def site_of_dump(path: Path) -> str | None:
    """The site of an XML file: the one in its name, or its folder's if it is named as in a dump."""
    if SITE.search(plain_name(path)):
        return site_named(path.name)
    folder = path.absolute().parent.resolve().name
    if plain_name(path) in DUMP_TABLES or SITE.search(folder.lower()):
        return site_named(folder)
    return None


def site_of_item(item: Any) -> str | None:
    """The site that an item from the API links to."""
    if isinstance(item, Mapping) and isinstance(owner := item.get("owner"), Mapping):
        host = _HOST.match(str(item.get("link") or owner.get("link")))
        if host and SITE.fullmatch(host[1]):
            return site_named(host[1])
    return None


class Sites:
    """Names users when several sites are read at once. With one site, an id is the name."""

    def __init__(self, site_of: Mapping[Path, str | None]) -> None:
        self._site_of = site_of
        self._accounts: dict[str, dict[str, str]] = {site: {} for site in site_of.values() if site}
        self._unjoined: dict[str, set[str]] = {}
        self.several = len(self._accounts) > 1

    def learn(self, site: str, accounts: Iterable[tuple[object, object]]) -> None:
        """Note the account of each user id, from `Users.xml` or the API."""
        for user, account in accounts:
            if (user_name := unit_name(user)) and (account_name := unit_name(account)):
                self._accounts[site].setdefault(user_name, account_name)

    def namer(self, site: str | None) -> Callable[[str], str]:
        """The function from an id on `site` to a unit's name."""

        def name(user: str) -> str:
            if site and (account := self._accounts[site].get(user)):
                return f"account:{account}"
            if not user.startswith(("post:", "comment:")):
                self._unjoined.setdefault(site or "sources of no known site", set()).add(user)
            return f"{site}:{user}" if site else user

        return name if self.several else str

    def warnings(self) -> Iterator[str]:
        """Where ids may have been joined wrongly, or could not be joined."""
        posts = [site for path, site in self._site_of.items() if "posts.xml" in plain_name(path)]
        unplaced = len(self._accounts) == 1 and None in self._site_of.values()
        if unplaced or len(set(posts)) < len(posts):
            yield (
                "The user ids of several sources were taken as one site's. If they come from "
                "different sites, put each dump in a folder named after its site."
            )
        if self._unjoined:
            counts = ", ".join(f"{len(ids):,} in {site}" for site, ids in self._unjoined.items())
            yield (
                f"One person may be several units: {len(self._accounts)} sites were read, and some "
                f"users have no AccountId ({counts}). Put each site's Users.xml beside its "
                "Posts.xml, or pass --one-site if the user ids are all from one site."
            )
