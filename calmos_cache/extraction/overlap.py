"""Concurrent start-up: threads hash the weights and scan the audio, while the calling thread loads the encoder.

All of torch's work stays on the calling thread, where Ctrl-C interrupts it.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue

from calmos_cache.audio.recordings import Recording
from calmos_cache.audio.retention import SampleBudget
from calmos_cache.common.precision import Precision
from calmos_cache.extraction.backbone import Backbone, find_backbone
from calmos_cache.extraction.corpus import AudioCorpus
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.files import list_content_files, list_feature_directories
from calmos_cache.store.layout import Tier
from calmos_cache.store.shards import read_clip_digests

_NAME_ERROR_TIMEOUT_SECONDS = 0.05  # an invalid backbone name fails within it, and so before torch's import


class BackgroundScan(AbstractContextManager["BackgroundScan"]):
    """Runs `scan_audio` for each corpus. Leaving the context cancels the files that have not started."""

    def __init__(self, corpora: Sequence[AudioCorpus], skip_missing: bool, budget: SampleBudget | None) -> None:
        self._budget, self._is_cancelled = budget, False
        self._scanned: SimpleQueue[list[Recording] | None] = SimpleQueue()  # None follows the last task's recordings
        for corpus in corpora:  # a missing file fails at once
            corpus.find_audio(skip_missing)
        self._thread = ThreadPoolExecutor(1)
        self._future = self._thread.submit(self._scan_corpora, corpora)

    def _scan_corpora(self, corpora: Sequence[AudioCorpus]) -> None:
        try:
            for corpus in corpora:
                corpus.scan_audio(self._budget, self._report_recordings)
        finally:
            self._scanned.put(None)

    def _report_recordings(self, recordings: list[Recording]) -> None:
        if self._is_cancelled:
            raise CancelledError
        self._scanned.put(recordings)

    def wait_for_uncached_clip(self, feature_sets: Sequence[FeatureSet]) -> FeatureSet | None:
        """Return the first of `feature_sets` that must encode a clip, or None if the scan ends before one is found."""
        cached_digests = [_list_cached_digests(feature_set) for feature_set in feature_sets]
        while not self._future.done() and (recordings := self._scanned.get()) is not None:
            for feature_set, digests in zip(feature_sets, cached_digests, strict=True):
                usable = (clip for clip in recordings if clip.sample_count >= feature_set.min_sample_count)
                if any(clip.digest not in digests for clip in usable):
                    self._enable_retention(True)
                    return feature_set
            if recordings:
                self._enable_retention(False)
        return None

    def _enable_retention(self, is_enabled: bool) -> None:
        if self._budget:
            self._budget.is_enabled = is_enabled

    def wait_for_completion(self) -> None:
        self._future.result()

    def __exit__(self, *exception: object) -> None:
        self._is_cancelled = True
        self._thread.shutdown()


def _list_cached_digests(feature_set: FeatureSet) -> set[str]:
    """The clips with means in any precision, unverified. Any other clip certainly needs encoding."""
    digests: set[str] = set()
    for path in list_content_files(feature_set.directory / Tier.MEANS, ".h5"):
        with suppress(OSError), path.open("rb") as file:  # planning reports an unreadable shard
            digests.update(read_clip_digests(file) or ())
    return digests


def find_backbones(names: Sequence[str], precision: Precision, root: Path) -> list[Backbone]:
    """Hash the weights. If the cache at `root` is empty, meanwhile import torch."""
    if list_feature_directories(root):
        return [find_backbone(name, precision) for name in names]
    future: Future[list[Backbone]] = Future()

    def find_all() -> None:
        try:
            future.set_result([find_backbone(name, precision) for name in names])
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=find_all, daemon=True).start()  # an executor would delay exit until a download ends
    if wait([future], _NAME_ERROR_TIMEOUT_SECONDS).done:
        future.result()
    import_module("torch")
    return future.result()
