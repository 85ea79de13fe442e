"""Size limits of tables. Readers check them before they allocate what a small file expands to."""

from pathlib import Path

from calmos_cache.common.errors import CalmosError

MAX_BYTES = 500_000_000  # of a file, and of its decoded cells
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 25_000_000  # empty ones too: each takes about 50 bytes while a table is read
MAX_CELL_LENGTH = 1_000  # characters, in a column that is used


def require_within_limit(path: Path, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        remedy = "Remove unused columns, or split the table."
        raise CalmosError(f"{path} has at least {amount:,} {unit}, and a table may have {limit:,}. {remedy}")


def require_shape(path: Path, row_count: int, column_count: int) -> None:
    require_within_limit(path, column_count, MAX_COLUMNS, "columns")
    require_within_limit(path, row_count, MAX_ROWS, "rows")
    require_within_limit(path, row_count * column_count, MAX_CELLS, "cells")
