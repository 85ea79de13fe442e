"""LaTeX source: escaped text, and booktabs tables that fit the page."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from calmos_cache.common.errors import escape_control_characters
from calmos_cache.common.outputs import REPORT_SIGNATURE

# These commands work in the font encodings OT1 and T1, with no package.
_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # \\ and \midrule would parse them as arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\symbol{34}}",
    "\N{EN DASH}": r"\textendash{}",
    "\N{EM DASH}": r"\textemdash{}",
    **{
        letter: f"\\{name}{{}}"
        for letter, name in zip("ßæÆœŒøØłŁ", ["ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L"], strict=True)
    },
}
_COMBINING_MARKS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING_MARKS, "`'^~=u.\"rHvc", strict=True))
_MAX_LINE_LENGTH = 40  # characters of a name
_MAX_WORD_LENGTH = 24
_MAX_HEADING_LENGTH = 16
_MAX_FLOAT_LINES = 30
_PREAMBLE_NOTE = f"% {REPORT_SIGNATURE}. It needs booktabs; with graphicx, a wide table shrinks to fit.\n"


def escape_latex(text: str) -> str:
    """A character that pdfLaTeX cannot set shows there as its code point, and as itself in XeLaTeX and LuaLaTeX."""
    text = escape_control_characters(unicodedata.normalize("NFC", text))
    return re.sub(r"([-,'])(?=\1)", r"\1{}", "".join(map(_escape_character, text)))  # prevents ligatures


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS or character.isascii():
        return _REPLACEMENTS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return rf"\ifdefined\Umathchar {character}\else[U+{ord(character):04X}]\allowbreak\fi{{}}"


def escape_breakable(text: str) -> str:
    """Escape `text` for a paragraph, which may then break within its long words."""
    parts = re.findall(rf"(?s).*?\S{{{_MAX_WORD_LENGTH}}}(?=\S)|.+", unicodedata.normalize("NFC", text))
    return r"\allowbreak{}".join(map(escape_latex, parts))


@dataclass(frozen=True)
class Row:
    section: str  # text; consecutive rows share a heading, and "" has none
    name: str  # text
    cells: list[str]  # LaTeX


@dataclass(frozen=True)
class Table:
    caption: str  # LaTeX
    headings: list[str]  # LaTeX, for each cell of a row
    rows: list[Row]
    is_wide: bool  # it spans both columns of a two-column page


def render_tables(tables: list[Table], label: str) -> str:
    """Return a file to \\input. Its floats are labelled `tab:LABEL`, `tab:LABEL:2` and so on."""
    parts = [(table, rows) for table in tables for rows in _split_rows(table.rows)]
    labels = [f"tab:{label}", *(f"tab:{label}:{number}" for number in range(2, len(parts) + 1))]
    floats = [_render_float(table, rows, name) for (table, rows), name in zip(parts, labels, strict=True)]
    return _PREAMBLE_NOTE + "\n".join(floats)


def render_heading(name: str) -> str:
    return _render_name(name, _MAX_HEADING_LENGTH)


def _split_rows(rows: list[Row]) -> Iterator[list[Row]]:
    """Yield parts that fit the height of a page. A section that fits one part is not divided."""
    part: list[Row] = []
    for _, group in groupby(rows, lambda row: row.section):
        section = list(group)
        for unit in [section] if _count_lines(section) <= _MAX_FLOAT_LINES else [[row] for row in section]:
            if part and _count_lines(part + unit) > _MAX_FLOAT_LINES:
                yield part
                part = []
            part += unit
    yield part


def _count_lines(rows: list[Row]) -> int:
    names = [*{row.section for row in rows}, *(row.name for row in rows)]
    return sum(len(_wrap_name(name)) for name in names)


def _wrap_name(name: str, width: int = _MAX_LINE_LENGTH) -> list[str]:
    return textwrap.wrap(escape_control_characters(name), width)


def _render_name(name: str, width: int = _MAX_LINE_LENGTH) -> str:
    lines = list(map(escape_latex, _wrap_name(name, width)))
    text = r"\\ ".join(lines)
    return text if len(lines) < 2 else rf"\begin{{tabular}}[b]{{@{{}}l@{{}}}}{text}\end{{tabular}}"


def _render_float(table: Table, rows: list[Row], label: str) -> str:
    environment = "table*" if table.is_wide else "table"
    headings = ["Method", *table.headings]
    lines = [
        rf"\begin{{{environment}}}[tp]",
        r"\centering",
        rf"\caption{{{table.caption}{'' if rows[0] is table.rows[0] else ' (Continued.)'}}}",
        rf"\label{{{label}}}\smallskip",
        r"\footnotesize\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{'l' * len(headings)}@{{}}}}",
        r"\toprule",
        " & ".join(headings) + r" \\",
    ]
    for section, section_rows in groupby(rows, lambda row: row.section):
        lines.append(r"\midrule")
        if section:
            lines.append(rf"\multicolumn{{{len(headings)}}}{{@{{}}l}}{{\itshape {_render_name(section)}}} \\")
        lines += [" & ".join([_render_name(row.name), *row.cells]) + r" \\" for row in section_rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", rf"\end{{{environment}}}", ""])
