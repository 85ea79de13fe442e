"""Output paths: locked against concurrent runs, and checked against inputs and other commands' results."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from calmos_cache.common.arguments import StrPath, resolve_path
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import is_stream

RESULT_TABLES = ("results", "layers", "predictions", "summary", "comparisons", "gaps", "means")
STUDY_REPORT_NAMES = (*(f"{table}.csv" for table in RESULT_TABLES), "run.json", "report.html", "figures")
EVALUATION_FILE = "evaluation.json"
EVALUATION_TABLES = ("results", "predictions", "summary", "comparisons")
# What evaluate writes for named or several predictors.
EVALUATION_NAMES = (*(f"{table}.csv" for table in EVALUATION_TABLES), EVALUATION_FILE, "report.html")
REPORT_SIGNATURE = "Written by calmos-cache report"  # in each file that only the report command writes

# The files in each command's output directory. finetune and run count as probe.
_OUTPUT_NAMES = {
    "probe": STUDY_REPORT_NAMES,
    "evaluate": ("results.csv",),
    "compare": ("comparison.html", "comparison.json", "comparison.csv"),
}
_LOCK_NAME = ".calmos-cache.lock"


@contextmanager
def open_output_directory(
    directory: StrPath, command: str, input_paths: Iterable[StrPath] = (), names: Iterable[str] = ()
) -> Iterator[Path]:
    """Lock `directory` for `command`, and yield its absolute path. `names` replace those of its usual files.

    Raises CalmosError if another run holds the lock, or if `command` would replace a file that it did not write.
    """
    directory = resolve_path(directory)
    validate_output_directory(directory, command, input_paths, names)
    with _lock_output(directory / _LOCK_NAME, directory):
        yield directory


@contextmanager
def open_output_file(
    path: StrPath, command: str, input_paths: Iterable[StrPath] = (), option: str = "--out"
) -> Iterator[Path]:
    """Lock the file `path` for `command`, and yield its absolute path. It may replace any unrelated file."""
    path = resolve_path(path)
    if is_stream(path):
        yield path
        return
    if path.is_symlink():  # the rename must replace the target, not the link
        path = path.resolve()
    _reject_inputs([path], input_paths, option)
    if path.exists() and (writer := _identify_writer(path.resolve())) not in (None, command):
        raise CalmosError(f"{option} {path} would replace a file that {writer} wrote. Pass another {option}.")
    with _lock_output(path.with_name(f".{path.name}.lock"), path, option):
        yield path


def validate_output_directory(
    directory: Path, command: str, input_paths: Iterable[StrPath] = (), names: Iterable[str] = ()
) -> None:
    if directory.exists() and not directory.is_dir():
        raise CalmosError(f"--out {directory} is a file. Pass a directory.")
    output_paths = [directory / name for name in names or _OUTPUT_NAMES[command]]
    _reject_inputs(output_paths, input_paths)
    for path in output_paths:
        writer = _identify_writer(path)
        # Without its cell records, a study cannot write the rows of its tables again.
        is_replaceable = writer == command and (command != "probe" or (directory / "cells").is_dir())
        if path.exists() and not is_replaceable:
            origin = f"an earlier {writer} wrote" if writer else f"{command} did not write"
            raise CalmosError(f"{directory} has {path.name}, which {origin} and would be lost. Pass another --out.")


def _reject_inputs(output_paths: Iterable[Path], input_paths: Iterable[StrPath], option: str = "--out") -> None:
    existing_paths = [path for path in output_paths if path.exists()]
    for input_path in map(resolve_path, input_paths if existing_paths else ()):
        for path in existing_paths:
            if input_path.exists() and input_path.samefile(path):
                raise CalmosError(f"{option} would replace one of the inputs, {path}. Pass another {option}.")


def _identify_writer(path: Path) -> str | None:
    """Return the command that wrote `path`, inferred from its sibling files, or None if none did."""
    directory = path.parent
    if path.name in EVALUATION_NAMES and (directory / EVALUATION_FILE).is_file():
        return "evaluate"
    is_study = (directory / "cells").is_dir() or (directory / "run.json").is_file()
    is_model = (directory / "model.json").is_file()
    if (is_study and path.name in STUDY_REPORT_NAMES) or (directory.name == "cells" and path.suffix == ".json"):
        return "probe"
    if is_model and path.name in ("model.json", "model.safetensors", "README.md"):
        return "probe"
    if path.name in _OUTPUT_NAMES["compare"] and (directory / "comparison.json").is_file():
        return "compare"
    return _identify_results_writer(path) if path.name == "results.csv" and path.is_file() else None


def _identify_results_writer(path: Path) -> str | None:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file, suppress(csv.Error):
        for row in islice(csv.DictReader(file), 1):
            if row.keys() >= {"recipe", "level", "srcc_low"}:
                return "probe" if row["recipe"] else "evaluate"
    return None


@contextmanager
def _lock_output(lock_path: Path, output_path: Path, option: str = "--out") -> Iterator[None]:
    """The OS releases the lock if the process exits. Directories that only the lock needed are removed."""
    new_directories = [directory for directory in lock_path.parents if not directory.exists()]
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise CalmosError(f"Another run is writing to {output_path}. Wait for it, or pass another {option}.") from None
    try:
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot unlink an open file
                    lock_path.unlink()
    finally:
        with suppress(OSError):  # not empty
            for directory in new_directories:
                directory.rmdir()


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Take the lock of `open_output_directory` without its checks, for a command that replaces no result."""
    with _lock_output(directory / _LOCK_NAME, directory, "directory"):
        yield
