"""The built-in corpus: the docstrings of the standard library, NumPy and SciPy.

Each documented module, class or function is one unit. The source files are parsed, not imported.
"""

import ast
import importlib.util
import os
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fl_naf.progress import task

MIN_WORDS = 20
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}
_DOCUMENTED = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_NOT_PROSE = re.compile(r"\s*(?:>>>|\.\. )")
_RULE = re.compile(r"^[ \t]*[-=~^*+ ]{3,}$", re.MULTILINE)
_PARAMETER = re.compile(r"^([\w*, ]+ : .*)$", re.MULTILINE)
_ROLE = re.compile(r":[a-z]+:(?=`)|`")


def docstrings() -> Iterator[tuple[str, str]]:
    """The dotted name and the prose of every object with at least `MIN_WORDS` words of it."""
    modules = [module for root, package in _roots() for module in _modules(root, package)]
    with task("Reading docstrings", len(modules)) as progress:
        for name, path in modules:
            progress.advance()
            source = path.read_bytes()
            if b'"""' in source:
                try:
                    with warnings.catch_warnings(action="ignore"):
                        tree = ast.parse(source)
                except (SyntaxError, ValueError):
                    continue
                yield from _documented(name, tree)


def _roots() -> Iterator[tuple[Path, tuple[str, ...]]]:
    yield Path(sysconfig.get_path("stdlib")), ()
    for package in ("numpy", "scipy"):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            yield Path(spec.origin).parent, (package,)


def _modules(root: Path, package: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        for path in (Path(folder, file) for file in sorted(files) if file.endswith(".py")):
            parts = (*package, *path.relative_to(root).with_suffix("").parts)
            yield ".".join(parts).removesuffix(".__init__"), path


def _documented(name: str, node: Any) -> Iterator[tuple[str, str]]:
    text = _prose(ast.get_docstring(node) or "")
    if len(text.split()) >= MIN_WORDS:
        yield name, text
    for child in node.body:
        if isinstance(child, _DOCUMENTED):
            yield from _documented(f"{name}.{child.name}", child)


def _prose(docstring: str) -> str:
    """The docstring without examples, directives and underlines, one paragraph a line."""
    text = _PARAMETER.sub(r"\n\1\n", _RULE.sub("", docstring))
    paragraphs = (part.partition(">>>")[0] for part in re.split(r"\n\s*\n", text))
    kept = (" ".join(part.split()) for part in paragraphs if not _NOT_PROSE.match(part))
    return _ROLE.sub("", "\n\n".join(filter(None, kept)))
