"""Tables on the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table

from calmos_cache.cli.terminal import print_line, print_paragraph
from calmos_cache.common.errors import escape_control_characters, format_count, format_truncated_list

type Section = tuple[str, list[list[str]]]  # a title and its rows


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*map(escape_control_characters, headings), box=None, show_header=bool(headings))
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)  # so that no number is truncated


def print_sections(headings: Sequence[tuple[str, str]], sections: Sequence[Section]) -> None:
    """Print one table, with each section's title on a line of its own.

    A heading has two lines. The upper one may extend over the next column, whose own is then empty.
    """
    sections = [("", [[lower for _, lower in headings]]), *sections]
    blocks = [[list(map(escape_control_characters, row)) for row in rows] for _, rows in sections]
    widths = [max(map(cell_len, column)) for column in zip(*(row for rows in blocks for row in rows), strict=True)]
    upper_line = ""
    for index, (upper, _) in enumerate(headings):
        upper_line = upper_line.ljust(sum(widths[:index]) + 2 * index) + upper
    for title, rows in zip([upper_line.rstrip(), *(title for title, _ in sections[1:])], blocks, strict=True):
        print_line(title)
        for row in rows:
            print_line("  ".join(map(set_cell_size, row, widths)).rstrip())


def format_number(value: float | None, sign: str = "", decimals: int = 3) -> str:
    return "-" if value is None else f"{value:{sign}.{decimals}f}"


def format_estimate(row: Mapping[str, Any], column: str, bound_prefix: str, sign: str = "") -> str:
    """`0.812 [0.750, 0.861]`, or the estimate alone if it has no interval."""
    low, high = row[f"{bound_prefix}low"], row[f"{bound_prefix}high"]
    interval = "" if low is None else f" [{format_number(low, sign)}, {format_number(high, sign)}]"
    return format_number(row[column], sign) + interval


def print_estimates(subject: str, rows: pl.DataFrame) -> None:
    """`rows` are one predictor's, at each level."""
    has_intervals = rows["mse_low"].is_not_null().any() or rows["srcc_low"].is_not_null().any()
    print_paragraph(f"  {subject}{', with 95% intervals' * has_intervals}:")
    for row in rows.to_dicts():
        metrics = "  ".join(f"{name.upper()} {format_estimate(row, name, f'{name}_')}" for name in ("srcc", "mse"))
        print_line(f"    {format_count(row['n'], row['level']) + ':':<17} {metrics}")


def print_columns(table: pl.DataFrame, number_format: str, /, **headings: str) -> None:
    """Print the columns that are the keys of `headings`, and a blank line. `low` is printed as an interval."""

    def format_value(row: Mapping[str, Any], name: str) -> str:
        value = row[name]
        if value is None:
            return "-"
        if name == "low":
            return f"{value:{number_format}} to {row['high']:{number_format}}"
        if isinstance(value, list):
            return format_truncated_list(value)
        return format(value, number_format if isinstance(value, float) else "")

    print_table(list(headings.values()), ([format_value(row, name) for name in headings] for row in table.to_dicts()))
    print_line()
