"""Users' names -> file names that every file system, shell and LaTeX's \\input accept."""

import re
from collections import Counter
from collections.abc import Iterable

from calmos_cache.common.digests import compute_digest, encode_canonical_json

_MAX_STEM_LENGTH = 120


def assign_file_stems(names: Iterable[Iterable[str | None]]) -> list[str]:
    """Join each item's components with hyphens. A stem that was altered or is not unique gets a hash of the item."""
    items = [list(components) for components in names]
    texts = ["-".join(filter(None, components)) for components in items]
    counts = Counter(text.lower() for text in texts)
    stems = []
    for components, text in zip(items, texts, strict=True):
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", text).lstrip("-")[:_MAX_STEM_LENGTH]
        if stem != text or counts[text.lower()] > 1:
            stem += f"_{compute_digest(encode_canonical_json(components))[:8]}"
        stems.append(stem)
    return stems
