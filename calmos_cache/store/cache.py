"""The entry point for reading a cache."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from calmos_cache.common.arguments import StrPath, resolve_path
from calmos_cache.common.errors import CalmosError
from calmos_cache.store.feature_sets import find_feature_set
from calmos_cache.store.features import Features
from calmos_cache.store.files import list_feature_directories
from calmos_cache.store.revisions import History, Revision, is_corpus_name, list_corpora


@dataclass(frozen=True)
class Cache:
    """The cache in the directory `root`."""

    root: Path

    def features(self, corpus: str, backbone: str, skip_missing: bool = False, target: str | None = None) -> Features:
        """Return the features of `corpus` from `backbone`. Both are cached names, each with an optional `@id`.

        `target` selects the scores of `clips["mos"]` in a corpus with several targets.
        Raises CalmosError if a name is unknown, if a mean is missing or, without `skip_missing`, if a clip is unusable.
        """
        revision = self.load_revision(corpus)
        if target is not None:
            revision = revision.select_target(target)
        return Features(revision, find_feature_set(self.root, backbone), skip_missing)

    def load_history(self, corpus: str, allow_corrupt: bool = False) -> History:
        return History(self.root, unicodedata.normalize("NFC", corpus), allow_corrupt)

    def load_revision(self, corpus: str) -> Revision:
        if is_corpus_name(corpus) and (revision := self.load_history(corpus).get_current()):
            return revision
        names = ", ".join(list_corpora(self.root)) or "none yet"
        raise CalmosError(f"The cache {self.root} has no corpus {corpus!r}. It has {names}. Run extract to add one.")

    def require_nonempty(self) -> None:
        """For commands that would otherwise succeed on a mistyped path."""
        if not (list_corpora(self.root) or list_feature_directories(self.root)):
            raise CalmosError(f"{self.root} has no corpus and no features. Pass the cache directory as --cache.")


def get_cache_root(directory: StrPath | None = None) -> Path:
    directory = os.fspath(directory or os.environ.get("CALMOS_CACHE_DIR") or "cache")
    if match := re.match(r"([A-Za-z][\w+.-]+):/", directory):  # Path() collapses "s3://" to "s3:/"
        raise CalmosError(
            f"--cache and CALMOS_CACHE_DIR take a local directory, not a URL ({match[1]}://...). "
            "Run pull URL to copy a remote cache to a local one, and push URL to upload it."
        )
    return resolve_path(directory)


def open_cache(directory: StrPath | None = None) -> Cache:
    """Return the cache in `directory` (default: `$CALMOS_CACHE_DIR`, else `./cache`), or raise CalmosError."""
    root = get_cache_root(directory)
    if not root.is_dir():
        raise CalmosError(f"There is no cache at {root}. Run extract first, or pass its directory as --cache.")
    return Cache(root)
