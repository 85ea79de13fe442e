"""Names of systems and groups that one table spells in two ways."""

import re
import unicodedata

import polars as pl

from calmos_cache.common.errors import CalmosError, format_error_list

# A hyphen before a digit may be a minus sign (snr-2, snr2), and a separator between digits is significant (1_11, 11_1).
_SEPARATORS = r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])|(?<=\d)[ _-]+(?=[^\W\d_])|(?<=[^\W\d_])[ _]+(?=\d)"


def normalize_text(column: str) -> pl.Expr:
    """Remove invisible differences: the Unicode form, invisible characters and color codes."""
    text = pl.col(column).str.normalize("NFC").str.replace_all("[\u00a0\u202f]", " ")
    return text.str.replace_all("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]|\x1b\\[[0-9;]*m", "")


def require_one_spelling(rows: pl.DataFrame, column: str, label: str) -> None:
    """Two spellings would count as two systems, and could fall on both sides of a split."""
    first_rows: dict[str, tuple[str, str, int]] = {}
    conflicts = []
    distinct = rows.drop_nulls(column).unique(column, keep="first", maintain_order=True)
    for name, source, line in distinct.select(column, "source", "line").iter_rows():
        first_name, first_source, first_line = first_rows.setdefault(_compute_key(name), (name, source, line))
        if first_name != name:
            location = f"line {first_line}" if first_source == source else f"{first_source}, line {first_line}"
            conflicts.append(f"{source}, line {line}: {name!r}, but {first_name!r} on {location}")
    if conflicts:
        heading = f"One {label} appears to have two spellings. Use one, or rename them if they are different:"
        raise CalmosError(format_error_list(heading, conflicts))


def _compute_key(name: str) -> str:
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    key = re.sub("[\u2010-\u2015\u2212]", "-", key)
    if match := re.fullmatch(r"0*(\d+)(\.0)?", key):  # spreadsheets turn 007 into 7, and data frames 7 into 7.0
        return match.group(1)
    return re.sub(_SEPARATORS, "", key)
