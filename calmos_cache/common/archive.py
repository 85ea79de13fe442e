"""Moving outputs to superseded/ instead of overwriting them."""

import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from calmos_cache.common.errors import format_count
from calmos_cache.common.files import write_atomically
from calmos_cache.common.progress import log


def archive_paths(directory: Path, paths: Iterable[Path]) -> Path:
    """Move those of `paths` that exist to a new subdirectory of `directory`/superseded, and return it."""
    parent = directory / "superseded"
    parent.mkdir(exist_ok=True)
    archive = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    archive.chmod(parent.stat().st_mode)
    for path in filter(Path.exists, paths):
        destination = archive / path.relative_to(directory)
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.rename(destination)
    return archive


def replace_files(directory: Path, contents: Mapping[Path, bytes]) -> None:
    """Write files in `directory`. One that exists with other content is archived, since it may have been edited."""
    if changed := [path for path, content in contents.items() if path.exists() and path.read_bytes() != content]:
        archive = archive_paths(directory, changed)
        log.warning("Moved %s with other content to %s.", format_count(len(changed), "earlier file"), archive)
    for path, content in contents.items():
        if not path.exists():
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
