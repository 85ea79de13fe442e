"""Immutable files: written under a temporary name, then renamed to the digest of their content."""

import json
import mmap
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import require_known_format, write_atomically

BLOCK_BYTES = 4096  # direct writes start on a multiple of this
DIGEST_PATTERN = "[0-9a-f]{32}"
IO_THREAD_COUNT = 4  # each thread may have a shard in memory
_STAGING_BYTES = 4 << 20


class CorruptFileError(CalmosError):
    path: Path
    reason: str


class UnreadableFileError(CorruptFileError):
    """Read permission is denied. Skip the file like a corrupt one, but never delete or supersede it."""


class RemovedFileError(CalmosError):
    """Another process deleted or quarantined a file after it was listed."""


@contextmanager
def translate_missing_file() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise RemovedFileError(f"{error.filename} was removed while it was in use. Run the command again.") from error


def create_corruption_error(
    path: Path, reason: object, remedy: str = "Copy or pull it again, or run extract."
) -> CorruptFileError:
    error = CorruptFileError(f"{path} is corrupt or only partly copied ({reason}). {remedy}")
    error.path, error.reason = path, str(reason)
    return error


def create_permission_error(path: Path, url: str | None = None) -> UnreadableFileError:
    error = UnreadableFileError(f"Cannot read {url or path}: permission denied. Its owner can run chmod g+rX on it.")
    error.path, error.reason = path, "permission denied"
    return error


def read_cache_file(path: Path) -> bytes:
    try:
        with translate_missing_file():
            return path.read_bytes()
    except PermissionError as error:
        raise create_permission_error(path) from error


@contextmanager
def write_cache_file(path: Path) -> Iterator[Path]:
    """As `write_atomically`. The file and any new directories take the cache root's group permissions."""
    root = _get_root(path)
    new_directories = [parent for parent in path.parents if root in parent.parents and not parent.exists()]
    try:
        with write_atomically(path) as temporary_path:
            for directory in new_directories:
                inherit_group_permissions(str(directory), str(root))
            yield temporary_path
            inherit_group_permissions(str(temporary_path), str(root))
    except PermissionError as error:
        raise _create_write_error(path) from error


def require_writable(path: Path) -> None:
    """Raise the error that `write_cache_file` would, without writing."""
    existing_parent = next(parent for parent in path.parents if os.path.exists(parent))  # noqa: PTH110
    if not existing_parent.is_dir():
        raise CalmosError(f"Cannot write to {path.parent}: {existing_parent} is a file. Pass a directory.")
    if not os.access(existing_parent, os.W_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids):
        raise _create_write_error(path)


def _get_root(path: Path) -> Path:
    return path.parents[3 if path.suffix == ".h5" else 2]


def _create_write_error(path: Path) -> CalmosError:
    return CalmosError(
        f"Cannot write to {path.parent}: permission denied. To share the cache with its group, "
        f"its owners must run chmod -R g+rwX {_get_root(path)}."
    )


def inherit_group_permissions(path: str, root: str, file_system: Any = os) -> None:
    """Give `path` the group and the group mode bits of `root`. `file_system` is `os` or an SFTP client."""
    # Some file systems have no modes. If chown fails, chmod must not run: it would grant access to another group.
    with suppress(OSError):
        status, root_status = file_system.stat(path), file_system.stat(root)
        mask = stat.S_IRWXG | stat.S_ISGID if stat.S_ISDIR(status.st_mode) else stat.S_IRGRP | stat.S_IWGRP
        group_bits = root_status.st_mode & mask
        if group_bits and status.st_gid != root_status.st_gid:
            file_system.chown(path, status.st_uid, root_status.st_gid)
        if group_bits & ~status.st_mode:
            file_system.chmod(path, stat.S_IMODE(status.st_mode) | group_bits)


def quarantine_shard(path: Path) -> None:
    """Rename `path`, so that the next extract or pull treats the shard as missing."""
    with suppress(OSError):  # the cache may be read-only
        path.replace(path.with_suffix(".damaged"))


def is_content_name(name: str, suffix: str) -> bool:
    """Whether `name` is a digest followed by `suffix`, unlike the temporary files of writers, rsync and editors."""
    return bool(re.fullmatch(DIGEST_PATTERN + re.escape(suffix), name))


def list_content_files(directory: Path, suffix: str) -> list[Path]:
    return sorted(path for path in directory.glob("*") if is_content_name(path.name, suffix) and path.is_file())


def list_feature_directories(root: Path) -> list[Path]:
    return sorted(path for path in root.glob("features/*") if is_content_name(path.name, "") and path.is_dir())


def get_free_bytes(directory: Path) -> int:
    """Return the free space of the file system of `directory`, which need not exist yet."""
    return shutil.disk_usage(next(parent for parent in (directory, *directory.parents) if parent.exists())).free


def write_at_offset(path: Path, offset: int, arrays: Iterable[np.ndarray]) -> None:
    """Write contiguous arrays end to end into an existing file.

    Full blocks bypass the page cache where the system allows. Filling it takes a tenth of a CPU encoder's
    time, and would evict the means and the audio for frames that may never be read.
    """
    staging = np.frombuffer(mmap.mmap(-1, _STAGING_BYTES), np.uint8)  # aligned, as direct writes must be
    staged_bytes = 0
    with path.open("r+b") as file:
        file.seek(offset)
        for array in arrays:
            data = array.reshape(-1).view(np.uint8)
            while len(data):
                byte_count = min(len(data), len(staging) - staged_bytes)
                staging[staged_bytes : staged_bytes + byte_count] = data[:byte_count]
                data, staged_bytes = data[byte_count:], staged_bytes + byte_count
                if staged_bytes == len(staging):
                    file.seek(written := _write_direct(path, file.tell(), staging), os.SEEK_CUR)
                    file.write(staging[written:].data)
                    staged_bytes = 0
        file.write(staging[:staged_bytes].data)


def _write_direct(path: Path, offset: int, data: np.ndarray) -> int:
    """Return the number of bytes written: 0 if the platform or the file system lacks O_DIRECT."""
    with suppress(AttributeError, OSError), FileIO(os.open(path, os.O_WRONLY | os.O_DIRECT), "w") as file:
        return os.pwrite(file.fileno(), data.data, offset)
    return 0


def prefetch_ranges(file: FileIO, offsets: list[int], size: int) -> None:
    """Start concurrent reads of `size` bytes at each of `offsets`, where the platform supports it."""
    with suppress(AttributeError):
        try:  # prefetching ranges that are already in the page cache would slow their reading by a fifth
            os.preadv(file.fileno(), [bytearray(1)], offsets[-1] + size - 1, os.RWF_NOWAIT)
        except OSError:
            for offset in offsets:
                os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)


def serialize_document(document: object) -> bytes:
    return encode_canonical_json(msgspec.to_builtins(document))


def has_content(path: Path, data: bytes) -> bool:
    with suppress(PermissionError):
        return path.is_file() and path.read_bytes() == data
    return False


def write_if_absent(path: Path, data: bytes) -> bool:
    """A corrupt or unreadable copy counts as absent. Returns whether the file was written."""
    if has_content(path, data):
        return False
    with write_cache_file(path) as temporary_path:
        temporary_path.write_bytes(data)
    return True


@contextmanager
def parse_document[T](path: Path, data: bytes, record_type: type[T], max_version: int) -> Iterator[T]:
    """Yield the validated content of `path`. An error in the caller's validation also counts as corruption."""
    if compute_digest(data) != path.stem:
        raise create_corruption_error(path, "its content does not match its name")
    try:
        content = json.loads(data)
        require_known_format(path, content["format"], max_version)
        yield msgspec.convert(content, record_type)
    except (KeyError, ValueError, TypeError, OverflowError, RecursionError, pl.exceptions.PolarsError) as error:
        raise create_corruption_error(path, "it does not follow the format") from error
