"""Content digests. They are not cryptographic: they detect corruption, not tampering."""

import json
import mmap
from collections.abc import Iterable
from pathlib import Path

import xxhash

# Each block waits twice for the GIL, up to 5 ms each time while another thread imports torch.
_BLOCK_SIZE = 16 << 20


def encode_canonical_json(content: object) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


def compute_digest(*chunks: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(chunks))


def compute_files_digest(paths: Iterable[Path]) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(mmap.mmap(-1, _BLOCK_SIZE))  # its pages are allocated on use
    for path in paths:
        with path.open("rb") as file:
            while size := file.readinto(buffer):
                digest.update(buffer[:size])
    return digest.hexdigest()
