"""Atomic file writes, and the version check of stored files."""

import errno
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calmos_cache.common.errors import CalmosError


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a character device, such as /dev/stdout, which a rename would destroy."""
    return path.is_fifo() or path.is_char_device()


def create_temporary_name() -> str:
    return f".{uuid.uuid4().hex}.tmp"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It is renamed to `path` once it is complete and synced to disk."""
    if is_stream(path):
        yield path
        return
    temporary_path = path.with_name(create_temporary_name())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if not is_disk_full(error):
            raise
        message = f"Insufficient disk space in {path.parent} ({error.strerror})."
        raise CalmosError(f"{message} Free some space, and run the command again to resume.") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def require_known_format(path: Path, version: int, max_version: int) -> None:
    """Reject a stored file whose format `version` is newer than this release's for its file type."""
    if version > max_version:
        raise CalmosError(f"{path} has format {version}, and this calmos-cache reads up to {max_version}. Upgrade it.")


def parse_bounded_json(data: bytes) -> Any:
    """As `json.loads`, but raise ValueError for a lone surrogate or an integer over 64 bits, which no table holds."""
    content = json.loads(data, parse_int=_parse_int64)
    if b"\\ud" in data:
        json.dumps(content, ensure_ascii=False).encode()
    return content


def _parse_int64(text: str) -> int:
    if (value := int(text)).bit_length() > 63:
        raise ValueError(f"{text} exceeds 64 bits")
    return value
