"""Sources given by name: fetched once, checked where a checksum is published, and cached.

`FL_NAF_CACHE` moves the cache. `FL_NAF_MIRROR` is a base URL that serves the same file names.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from lxml import etree

from fl_naf.errors import InputError
from fl_naf.progress import Task, say, task

FEDERATED = "stackoverflow"
SITE = re.compile(
    r"(?:[a-z0-9-]+\.)+stackexchange\.com"
    r"|(?:[a-z]+\.)*(?:(?:stackoverflow|superuser|serverfault|askubuntu|stackapps)\.com"
    r"|mathoverflow\.net)"
)
_DUMPS = "https://archive.org/download/stackexchange"
_FEDERATED_FILES = "https://storage.googleapis.com/tff-datasets-public"
_WORD_COUNT_HASH = "sha256:1dc00256d6e527c54b9756d968118378ae14e6692c0b3b6cad470cdd3f0c519c"
_TIMEOUT_SECONDS = 60


def fetch_federated() -> Path:
    """The federated data set: TensorFlow Federated's unpacked copy if there is one."""
    unpacked = Path.home() / ".tff" / "stackoverflow.sqlite"
    return unpacked if unpacked.is_file() else _fetch(_FEDERATED_FILES, "stackoverflow.sqlite.lzma")


def fetch_word_counts() -> Path:
    """The federated data set's published word list."""
    return _fetch(_FEDERATED_FILES, "stackoverflow.word_count.tar.bz2", _WORD_COUNT_HASH)


def fetch_site(site: str, *, users: bool) -> list[Path]:
    """A site's dump. Stack Overflow's is one archive a table; `users` asks for that table too."""
    names = [f"{site}.7z"]
    if site == "stackoverflow.com":
        names = [f"{site}-{table}.7z" for table in ("Posts", "Comments", "Users")[: 2 + users]]
    missing = [name for name in names if not (_cache() / name).is_file()]
    checksums = _dump_checksums() if missing else {}
    if checksums and not checksums.keys() >= set(missing):
        raise InputError(f"There is no dump of {site}. Check the site's name.")
    return [_fetch(_DUMPS, name, checksums.get(name)) for name in names]


def _cache() -> Path:
    import pooch

    return Path(os.environ.get("FL_NAF_CACHE") or pooch.os_cache("fl-naf")).expanduser()


def _url(base: str, name: str) -> str:
    return f"{(os.environ.get('FL_NAF_MIRROR') or base).rstrip('/')}/{name}"


def _dump_checksums() -> dict[str, str | None]:
    """Each dump's SHA-1 from the Internet Archive's list of files; none if there is no list."""
    import requests

    url = _url(_DUMPS, "stackexchange_files.xml")
    with _explained(url):
        response = requests.get(url, timeout=_TIMEOUT_SECONDS)
        if response.status_code == 404:
            return {}
        response.raise_for_status()
        parser = etree.XMLParser(resolve_entities=False, no_network=True)
        files = etree.fromstring(response.content, parser).iter("file")
        digests = {file.get("name"): file.findtext("sha1") for file in files}
    return {name: f"sha1:{digest}" if digest else None for name, digest in digests.items()}


def _fetch(base: str, name: str, checksum: str | None = None) -> Path:
    """The cached file. It takes its name only once it is whole and has passed its check."""
    import pooch

    path, url = _cache() / name, _url(base, name)
    if path.is_file():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{name}.lock")), ExitStack() as stack, _explained(url):
        say(f"Downloading {url} into {path.parent}")
        if checksum is None:
            say("No checksum is published for it.")
        stack.callback(pooch.get_logger().setLevel, pooch.get_logger().level)
        pooch.get_logger().setLevel("WARNING")
        downloader = pooch.HTTPDownloader(
            progressbar=_Progress(name, stack), chunk_size=1 << 20, timeout=_TIMEOUT_SECONDS
        )
        pooch.retrieve(url, checksum, fname=name, path=path.parent, downloader=downloader)
    return path


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, etree.XMLSyntaxError) as error:
        if getattr(getattr(error, "response", None), "status_code", None) == 404:
            raise InputError(f"{url} does not exist. Check the name.") from error
        cause = "its checksum is wrong" if "known hash" in str(error) else str(error)
        raise OSError(
            f"Cannot download {url}: {cause}. Nothing was kept. Try again, or download it "
            "yourself and give its path."
        ) from error


class _Progress:
    """Our progress display, in the shape of the bar that pooch drives."""

    def __init__(self, name: str, stack: ExitStack) -> None:
        self._name, self._stack = name, stack
        self._task: Task | None = None
        self.total: Any = None

    def update(self, amount: int) -> None:
        if self._task is None:
            self._task = self._stack.enter_context(task(self._name, self.total or None))
        self._task.advance(amount)

    def reset(self) -> None:
        """Pooch calls this and `close` at the end; the stack closes the display."""

    close = reset
