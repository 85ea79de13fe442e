"""The methods' full names in a summary table."""

import polars as pl

from calmos_cache.common.method_titles import get_method_title


def add_method_titles(summary: pl.DataFrame) -> pl.DataFrame:
    """Add `method_title`: the method's full name, and whatever its `title` has after the short name."""
    titles: list[str | None] = []
    for backbone, method, title in summary["backbone", "method", "title"].rows():
        prefix = f"{backbone} {method}"
        if backbone is not None and title.startswith(prefix):
            titles.append(", ".join(filter(None, [get_method_title(method), title.removeprefix(prefix).strip()])))
        else:
            titles.append(None)
    return summary.with_columns(method_title=pl.Series(titles, dtype=pl.String).fill_null(summary["method_label"]))
