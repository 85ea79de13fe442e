"""Writing result tables as CSV files, and archiving what the report command derived from earlier ones."""

import filecmp
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from calmos_cache.common.archive import archive_paths
from calmos_cache.common.errors import format_count
from calmos_cache.common.files import write_atomically
from calmos_cache.common.outputs import REPORT_SIGNATURE
from calmos_cache.common.progress import log
from calmos_cache.corpora.tables import write_csv

_DERIVED_PATTERNS = ("tables/*.tex", "figures/*.pdf", "report.html")


def write_table_files(directory: Path, tables: Mapping[str, pl.DataFrame]) -> None:
    """Write each table to `directory`/NAME.csv. The caller holds the lock of `directory`."""
    derived_paths = _list_derived_files(directory)
    for name, table in tables.items():
        path = directory / f"{name}.csv"
        with write_atomically(path) as temporary_path:
            write_csv(table, temporary_path)
            if derived_paths and not (path.is_file() and filecmp.cmp(path, temporary_path, shallow=False)):
                log.warning(
                    "The results changed, so %s of the report command moved to %s. Run: calmos-cache report %s",
                    format_count(len(derived_paths), "outdated file"),
                    archive_paths(directory, derived_paths),
                    directory,
                )
                derived_paths = []


def _list_derived_files(directory: Path) -> list[Path]:
    """Only files with the signature count, since `directory` may also contain the user's own paper."""
    paths = (path for pattern in _DERIVED_PATTERNS for path in directory.glob(pattern))
    return [path for path in paths if path.is_file() and REPORT_SIGNATURE.encode() in path.read_bytes()]
