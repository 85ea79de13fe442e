"""Downloads from the Hugging Face Hub. A file counts as absent only if the Hub says so, never after an outage."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log


def fetch_first_file(hub_id: str, revision: str, file_names: Sequence[str]) -> Path | None:
    """Return the local path of the first of `file_names` that the repository has, or None if it has none.

    A file that is already downloaded comes first and costs no request, unless `revision` is a branch or a tag.
    """
    allows_cached = re.fullmatch("([0-9a-f]{40})?", revision)
    if allows_cached and (path := _find_cached_file(hub_id, revision, file_names)):
        return path
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache, utils

    # Like the other progress bars, it is shown only on a terminal, and cleared on completion.
    bar: Any = partial(utils.tqdm, leave=False, delay=1, disable=None if log.isEnabledFor(logging.INFO) else True)
    with translate_hub_errors(hub_id):
        if allows_cached:
            # A path, None if unknown, or a sentinel if the file is known to be absent.
            entries = {name: try_to_load_from_cache(hub_id, name, revision=revision or None) for name in file_names}
            file_names = [name for name, entry in entries.items() if entry is None or isinstance(entry, str)]
        for name in file_names:
            with suppress(errors.RemoteEntryNotFoundError):
                return Path(hf_hub_download(hub_id, name, revision=revision or None, tqdm_class=bar))
    return None


def _find_cached_file(hub_id: str, commit: str, file_names: Sequence[str]) -> Path | None:
    """Read the documented layout of the Hub's cache, since its client is slow to import. `commit` may be empty."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *hub_id.split("/")]))
    with suppress(OSError, ValueError):
        directory = repository / "snapshots" / (commit or (repository / "refs" / "main").read_text())
        return next((directory / name for name in file_names if (directory / name).is_file()), None)
    return None


@contextmanager
def translate_hub_errors(hub_id: str) -> Iterator[None]:
    """Raise any failure of a download as a CalmosError that names its cause."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the HTTP client and the Xet client raise unrelated exception classes
        cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        remedy = "Check the network and run the command again, or pass a local directory."
        if isinstance(cause, errors.OfflineModeIsEnabled):
            reason, remedy = "HF_HUB_OFFLINE is set", "Unset it, or pass a local directory."
        elif isinstance(cause, errors.HfHubHTTPError):
            reason = f"HTTP {cause.response.status_code} {cause.response.reason_phrase}"
            if cause.response.status_code in (401, 403, 404):
                remedy = "Check the name, the revision and your access to it, or pass a local directory."
        else:
            reason = f"{type(cause).__name__}: {str(cause).strip().partition('\n')[0].rstrip('.')}"
        raise CalmosError(f"Cannot download {hub_id} from Hugging Face ({reason}). {remedy}") from error
