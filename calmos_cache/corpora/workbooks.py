"""Excel workbooks -> one frame of text for each sheet."""

import zipfile
import zlib
from array import array
from pathlib import Path
from typing import IO
from xml.parsers import expat

import fastexcel
import polars as pl

from calmos_cache.common.errors import CalmosError
from calmos_cache.corpora import limits

# zipfile raises RuntimeError for an encrypted member or an unknown compression, and OSError for an invalid offset.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError)


def read_sheets(path: Path) -> dict[str, pl.DataFrame]:
    """The sheets that are not empty, by name."""
    try:
        if path.suffix.lower() == ".xlsx":
            _require_decoded_size(path)
        workbook = fastexcel.read_excel(path)
        names = workbook.sheet_names
        sheets = (workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string") for name in names)
        return {sheet.name: sheet.to_polars().cast(pl.String) for sheet in sheets if sheet.width}
    except (fastexcel.FastExcelError, *_ARCHIVE_ERRORS, expat.ExpatError, ValueError, LookupError) as error:
        cause = str(error).strip().partition("\n")[0][:150]
        raise CalmosError(f"{path} is not a workbook ({cause}). Save it again.") from error


def _require_decoded_size(path: Path) -> None:
    """fastexcel aborts the process when it cannot allocate a sheet's rectangle, so measure the XML first."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.lower().endswith(".xml")]
        unpacked_bytes = sum(member.file_size for member in members)
        limits.require_within_limit(path, unpacked_bytes, limits.MAX_BYTES, "bytes unpacked")
        counter = _SizeCounter(path)
        for member in sorted(members, key=lambda member: "sharedstrings" not in member.filename.lower()):
            if "sheet" in member.filename.lower() or "sharedstrings" in member.filename.lower():
                with archive.open(member) as file:
                    counter.count_member(file)


class _SizeCounter:
    """Counts the cells of each sheet's rectangle, and the text that references to shared strings expand to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.string_lengths = array("Q")
        self.text_length = self.cell_count = 0

    def count_member(self, file: IO[bytes]) -> None:
        self.tag = self.reference = ""
        self.is_shared = False
        self.row = self.column = self.row_count = self.column_count = 0
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = self._start_element
        parser.CharacterDataHandler = self._count_text
        parser.ParseFile(file)
        self.cell_count += self.row_count * self.column_count
        limits.require_within_limit(self.path, self.text_length, limits.MAX_BYTES, "bytes of text")

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        self.tag = name.rpartition(":")[2]
        if self.tag == "c":
            self.is_shared = attributes.get("t") == "s"
            self.reference = attributes.get("r", "")
            self.column += 1
        elif self.tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), 0
        elif self.tag == "si":
            self.string_lengths.append(0)
        elif self.tag in ("v", "is"):  # a cell that is only formatted has neither
            self._count_cell()

    def _count_cell(self) -> None:
        if self.reference:
            letters = self.reference.rstrip("0123456789")
            self.row, self.column = int(self.reference[len(letters) :]), 0
            for letter in letters.upper():
                self.column = 26 * self.column + ord(letter) - ord("A") + 1
        self.row_count = max(self.row_count, self.row)
        self.column_count = max(self.column_count, self.column)
        cell_count = self.cell_count + self.row_count * self.column_count
        if self.column_count > limits.MAX_COLUMNS or cell_count > limits.MAX_CELLS:
            raise CalmosError(
                f"{self.path}: cell {self.reference} extends its sheet to {self.row_count:,} rows and "
                f"{self.column_count:,} columns, and a workbook may have {limits.MAX_COLUMNS:,} columns and "
                f"{limits.MAX_CELLS:,} cells. Clear unused cells, or save the table as CSV."
            )

    def _count_text(self, text: str) -> None:
        if self.tag == "v" and self.is_shared and text.isdecimal():
            self.text_length += self.string_lengths[int(text)]
        elif self.tag == "t" and self.string_lengths and not self.row:
            self.string_lengths[-1] += len(text.encode())
