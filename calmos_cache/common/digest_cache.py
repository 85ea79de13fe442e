"""A per-user cache of file digests, so that unchanged weights and audio are not read again.

It is stored outside the feature cache, since its keys are valid on one file system only. It is safe to delete.
"""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from calmos_cache import __version__
from calmos_cache.common.arguments import expand_user
from calmos_cache.common.digests import compute_digest, encode_canonical_json

MIN_TOTAL_BYTES = 16 << 20  # smaller inputs are fast to hash again
MIN_FILE_AGE_SECONDS = 3  # timestamps have a resolution of up to 2 s, which could hide a second modification
_MIN_TIMESTAMP = 1e9  # reproducible container images date every file 1970 or 1980
_is_read_only = ContextVar("is_read_only", default=False)


@contextmanager
def use_read_only_digests(is_read_only: bool) -> Iterator[None]:
    """For dry runs. It applies to the current thread."""
    token = _is_read_only.set(is_read_only)
    try:
        yield
    finally:
        _is_read_only.reset(token)


def compute_fingerprint(path: Path) -> str | None:
    """Return a key that changes with the file, as no program can set ctime, or None if timestamps are unreliable."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # on NFS, stat alone may return cached attributes
    except OSError:
        return None
    status = os.fstat(descriptor)
    os.close(descriptor)
    return format_fingerprint(path, status)


def format_fingerprint(path: Path, status: os.stat_result) -> str | None:
    """As `compute_fingerprint`, from the `status` of a file that was just opened."""
    if not _MIN_TIMESTAMP < max(status.st_ctime, status.st_mtime) < time.time() - MIN_FILE_AGE_SECONDS:
        return None
    attributes = b" %d %d %d %d" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return compute_digest(os.fsencode(path), attributes)


class DigestCache:
    """The last run's results in one `namespace`, by fingerprint. Compute a fingerprint before reading its file."""

    def __init__(self, *namespace: str) -> None:
        directory = Path(os.environ.get("CALMOS_MEMO_DIR") or expand_user("~/.cache/calmos-cache"))
        self._path = directory / f"{compute_digest(encode_canonical_json([__version__, *namespace]))}.memo"
        self.entries: dict[str, Any] = {}
        with suppress(OSError):
            digest, _, data = self._path.read_bytes().partition(b"\n")
            if digest == compute_digest(data).encode():  # otherwise it is corrupt or partially written
                self.entries = json.loads(data)

    def save_entries(self, entries: Mapping[str, object], total_bytes: int) -> None:
        """`total_bytes` is the size of the files that `entries` describes."""
        if total_bytes >= MIN_TOTAL_BYTES and not (entries.keys() <= self.entries.keys() or _is_read_only.get()):
            with suppress(OSError):  # the home directory may be read-only
                self._path.parent.mkdir(parents=True, exist_ok=True)
                data = encode_canonical_json(dict(entries))
                self._path.write_bytes(compute_digest(data).encode() + b"\n" + data)
