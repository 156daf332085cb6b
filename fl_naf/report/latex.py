"""Tables as LaTeX that compiles by itself, and also inside a paper."""

import re
from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex

from fl_naf.report.layout import Table
from fl_naf.report.wording import printable

# LaTeX makes \@nodocument \relax at \begin{document}, so these lines do nothing in a paper.
_BEGIN = r"""% Compile this file, or input it in a paper. It needs \usepackage{booktabs},
% and fontenc for any letters that LaTeX's default lacks. With graphicx, a wide table is shrunk.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\flnafend{}\else
\documentclass{article}\usepackage{booktabs,graphicx}\pagestyle{empty}
\def\flnafend{\end{document}}\begin{document}\fi
\def\flnaffit#1{\sbox0{#1}\ifdim\wd0>\linewidth\ifdefined\resizebox
\sbox0{\resizebox{\linewidth}{!}{#1}}\fi\fi\makebox[\linewidth]{\usebox0}}
"""
_MOST_ROWS = 36  # A float cannot break across pages.


def latex_document(tables: Sequence[Table]) -> str:
    """The tables, each a float with the label ``tab:fl-naf-`` and its own."""
    floats = [
        "\n".join(_float(table, start))
        for table in tables
        for start in range(0, max(len(table.body), 1), _MOST_ROWS)
    ]
    return "\n\n".join([_BEGIN.rstrip(), *floats, "\\flnafend\n"])


def _float(table: Table, start: int) -> list[str]:
    left, body = table.text_columns, table.body[start : start + _MOST_ROWS]
    width = sum(max(map(len, column)) + 2 for column in zip(table.header, *body, strict=True))
    size, gap = ("scriptsize", 3.5) if width > 85 else ("footnotesize", 4)
    columns = ("l" * left).ljust(len(table.header), "r")
    label = rf"\label{{tab:fl-naf-{table.label}}}" * (not start)
    notes = table.notes if start + _MOST_ROWS >= len(table.body) else []

    def line(cells: list[str]) -> str:
        # Without its braces, a name that begins with [ would be an argument of the line break.
        names = [f"{{{_escape(cell)}}}" for cell in cells[:left]]
        return "    " + " & ".join([*names, *map(_cell, cells[left:])]) + r" \\"

    return [
        r"\begin{table}[!htbp]",
        rf"  \centering\{size}\setlength{{\tabcolsep}}{{{gap}pt}}",
        rf"  \caption{{{_escape(table.title + ', continued' * bool(start))}}}{label}\smallskip",
        rf"  \flnaffit{{\begin{{tabular}}{{{columns}}}",
        r"    \toprule",
        line(table.header),
        r"    \midrule",
        *map(line, body),
        r"    \bottomrule",
        r"  \end{tabular}}\par\smallskip\raggedright",
        *(rf"  {_marked(_escape(note))}\par" for note in notes),
        r"\end{table}",
    ]


def _escape(text: str) -> str:
    escaped = unicode_to_latex(
        printable(text), unknown_char_policy="replace", unknown_char_warning=False
    )
    return re.sub(r"\b([e2])\{\\textasciicircum\}([kK])\b", r"$\1^\2$", escaped)


def _cell(text: str) -> str:
    if power := re.fullmatch(r"([\d.]+)e(-?\d+)", text):
        return rf"${power[1]}\times10^{{{int(power[2])}}}$".replace(r"$1\times", "$")
    return {"inf": r"$\infty$", "-": "--"}.get(text) or _marked(_escape(text))


def _marked(text: str) -> str:
    """`text`, with a note's mark, such as [1], raised."""
    return re.sub(r"^\[(\d+)\] | \[(\d+)\]$", r"\\textsuperscript{\1\2}", text)
