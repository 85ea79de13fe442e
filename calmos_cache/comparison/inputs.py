"""Directories -> system names, and the clip names by which systems are paired."""

import os
from collections import Counter
from pathlib import Path, PurePosixPath

import polars as pl

from calmos_cache.common.errors import CalmosError
from calmos_cache.corpora.names import list_audio


def list_system_clips(directories: list[Path]) -> pl.DataFrame:
    """Return the `system`, `name` and `path` of each audio file."""
    files_by_system = list(map(_list_directory, directories))
    if all(len({PurePosixPath(id).stem for id in files}) == len(files) for files in files_by_system):
        # No directory repeats a file name, so clips pair regardless of their subdirectories.
        files_by_system = [{PurePosixPath(id).name: path for id, path in files.items()} for files in files_by_system]
    systems = zip(_create_system_names(directories), files_by_system, strict=True)
    rows = [(system, name, path) for system, files in systems for name, path in _strip_extensions(files)]
    return pl.DataFrame(rows, ["system", "name", "path"], orient="row")


def _list_directory(directory: Path) -> dict[str, str]:
    if not directory.exists():
        reason = "does not exist"
    elif not directory.is_dir():
        reason = "is a file, not a directory (predict scores single files)"
    elif files := list_audio(directory):
        return files
    else:
        reason = "contains no audio files"
    raise CalmosError(f"{directory} {reason}. compare takes one directory of audio files for each system.")


def _create_system_names(directories: list[Path]) -> list[str]:
    """Return the shortest path suffixes, of equal depth, that distinguish the directories."""
    all_components = [Path(os.path.abspath(path)).parts for path in directories]  # noqa: PTH100 (keeps symlinks)
    depth = 1
    while len({components[-depth:] for components in all_components}) < len(set(all_components)):
        depth += 1
    names = [PurePosixPath(*components[-depth:]).as_posix() for components in all_components]
    return [f"{name} ({index + 1})" if name in names[:index] else name for index, name in enumerate(names)]


def _strip_extensions(files: dict[str, str]) -> list[tuple[str, str]]:
    """Return (name, path) pairs. A name has no extension, so that a.wav pairs with a.flac, unless that is ambiguous."""
    stems = {id: id.rpartition(".")[0] for id in files}
    name_counts = Counter([*stems.values(), *files])
    return [(stem if name_counts[stem] == 1 else id, files[id]) for id, stem in stems.items()]
