"""Unpacking 7z and zip archives into a scratch folder, within limits."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fl_naf.data.limits import MAX_MEMBERS, check_expansion, check_space, damage_refused
from fl_naf.errors import InputError

SEVEN_ZIP = b"7z\xbc\xaf\x27\x1c"
ZIP = b"PK\x03\x04"


def unpack(path: Path, folder: Path, wanted: Callable[[str], bool]) -> int:
    """Unpack the files whose names are `wanted` into `folder`; return how many others there are.

    Nothing is written until every member's path and the total size have been checked.
    """
    import py7zr

    archive: Any
    files: list[Any]
    kind = py7zr.SevenZipFile if py7zr.is_7zfile(path) else zipfile.ZipFile
    with damage_refused("archive"), kind(path) as archive:
        if isinstance(archive, zipfile.ZipFile):
            files, extract = [i for i in archive.infolist() if not i.is_dir()], archive.extractall
            members = [(i.filename, i.file_size, i.external_attr >> 28 == 10) for i in files]
        else:
            files, extract = [i for i in archive.list() if not i.is_directory], archive.extract
            members = [(i.filename, i.uncompressed, i.is_symlink) for i in files]
        _check(members, path)
        sizes = {name: size for name, size, _ in members if wanted(name)}
        check_space(folder, sum(sizes.values()), "Unpacking")
        extract(folder, list(sizes))
    return len(members) - len(sizes)


def _check(members: list[tuple[str, int, bool]], path: Path) -> None:
    if len(members) > MAX_MEMBERS:
        raise InputError(f"The archive has over {MAX_MEMBERS:,} files. Unpack it yourself.")
    for name, _, is_link in members:
        if is_link or re.search(r"^(?:[/\\]|[A-Za-z]:)|(?:^|[/\\])\.\.(?:[/\\]|$)", name):
            raise InputError(
                f"The archive's member {name!r} is a link or a path that leaves its folder. "
                "Get the archive from a source that you trust."
            )
    if len({name for name, _, _ in members}) < len(members):
        raise InputError("Two files in the archive have the same name. Pack it again.")
    check_expansion(path.stat().st_size, sum(size for _, size, _ in members))
