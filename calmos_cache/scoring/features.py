"""One backbone's features for a saved model: from the cache if it has them, otherwise from the encoder."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain
from pathlib import Path

import numpy as np

from calmos_cache.backbones.checkpoints import Checkpoint
from calmos_cache.backbones.encoder import Encoder
from calmos_cache.common.precision import Precision
from calmos_cache.extraction.encode import WindowFeatures, encode_recordings
from calmos_cache.models.config import BackboneEntry
from calmos_cache.scoring.inputs import Clip
from calmos_cache.scoring.shared_frames import FrameSelection, FrameSpool, merge_frame_specs
from calmos_cache.scoring.timeline import TimelineRecorder
from calmos_cache.store.feature_sets import FeatureSet, list_feature_sets
from calmos_cache.store.feature_source import CachedFeatures, FeatureSource
from calmos_cache.store.layout import FeatureSpec

# By the frames that a head reads, or under None if no head reads any. Each source has the same means.
ClipSources = Mapping[FeatureSpec | None, FeatureSource]
CachedSources = Mapping[FeatureSpec | None, CachedFeatures]

_READ_BATCH_SIZE = 64  # clips whose cached means are read together


class EncodedFeatures:
    """A FeatureSource over the output of `encode_recordings`. Clips must be read in that order."""

    def __init__(self, batches: Iterable[list[WindowFeatures]], layer_count: int) -> None:
        self._windows, self._layer_count = chain.from_iterable(batches), layer_count
        self._finished_digest: str | None = None

    def iterate_frames(self, digest: str) -> Iterator[np.ndarray]:
        while self._finished_digest != digest:
            features = next(self._windows)
            if features.window.digest != digest:
                raise LookupError(f"Clip {digest} was requested, but the next one is {features.window.digest}.")
            if features.is_last:
                self._finished_digest, self._means = digest, features.mean
            if features.frames.size:
                yield features.frames if features.scales is None else features.frames * features.scales[:, None]

    def read_means(self, digest: str) -> np.ndarray:
        deque(self.iterate_frames(digest), maxlen=0)  # consume the clip's unread windows
        return self._means[: self._layer_count]  # an encoder that is not packed computes every layer


class BatchedCacheReader:
    """A FeatureSource over the cached clips `digests`. Their means must be read in that order, once each."""

    def __init__(self, cache: CachedFeatures, digests: Sequence[str]) -> None:
        self._cache = cache
        batches = map(cache.read_means, batched(digests, _READ_BATCH_SIZE))
        self._means = zip(digests, chain.from_iterable(batches), strict=True)

    def iterate_frames(self, digest: str) -> Iterator[np.ndarray]:
        return self._cache.iterate_frames(digest)

    def read_means(self, digest: str) -> np.ndarray:
        next_digest, means = next(self._means)
        if next_digest != digest:
            raise LookupError(f"Clip {digest} was requested, but the next one is {next_digest}.")
        return means


@dataclass(frozen=True)
class FeatureRequest:
    """What one head reads from one backbone."""

    backbone: BackboneEntry
    layer_count: int  # of the means, from layer 0
    frame_spec: FeatureSpec | None
    minimum_cached: Precision
    precision: Precision  # of the encoder

    @property
    def sharing_key(self) -> tuple[str, bool, bool]:
        """fp32 features also serve a head that was trained on bf16, but one that was trained on int8 needs those."""
        return self.backbone.id, self.minimum_cached == Precision.INT8, self.precision == Precision.INT8


class FeatureProvider:
    """For `requests` of one `sharing_key`. The cache and the weights load on first use, also after unpickling."""

    def __init__(
        self,
        find_checkpoint: Callable[[], Checkpoint],
        cache_root: Path | None,
        requests: Sequence[FeatureRequest],
        device: str,
    ) -> None:
        self.find_checkpoint, self.cache_root, self.device = find_checkpoint, cache_root, device
        self.feature_set_id = requests[0].backbone.id
        self.precision = _get_highest_precision(request.precision for request in requests)  # of the encoder
        minimum = _get_highest_precision(request.minimum_cached for request in requests)
        # These specs are the least exact that the cache may serve.
        self.mean_spec = FeatureSpec.for_means(minimum, max(request.layer_count for request in requests))
        self.frame_specs = [request.frame_spec for request in requests if request.frame_spec]  # one for each reader
        self._encoded_frame_spec = merge_frame_specs(self.frame_specs) if self.frame_specs else None
        self._cached_features: dict[bool, CachedSources] = {}

    def __getstate__(self) -> dict[str, object]:
        """Omit the memoized values, which hold open files and closures."""
        state = {name: value for name, value in vars(self).items() if name not in ("feature_set", "encoder")}
        return state | {"_cached_features": {}}

    @cached_property
    def feature_set(self) -> FeatureSet | None:
        feature_sets = list_feature_sets(self.cache_root) if self.cache_root else []
        return next((entry for entry in feature_sets if entry.id == self.feature_set_id), None)

    @cached_property
    def encoder(self) -> Encoder:
        from calmos_cache.backbones.loading import load_encoder  # scoring from the cache alone needs no encoder

        return load_encoder(self.find_checkpoint(), self.device, self.precision, max_layer=self.mean_spec.layers[-1])

    def open_cached(self, same_precision: bool) -> CachedSources:
        """`same_precision` admits only features in the encoder's precision. The result is memoized."""
        # A head trained on int8 features has learned their errors, so more exact ones would move its scores.
        is_exact = same_precision or self.mean_spec.precision == Precision.INT8

        def select_precision(spec: FeatureSpec) -> FeatureSpec:
            return replace(spec, precision=self.precision) if is_exact else spec

        if self.feature_set and is_exact not in self._cached_features:
            mean_spec = select_precision(self.mean_spec)
            specs: Iterable[FeatureSpec | None] = dict.fromkeys(self.frame_specs) or [None]
            self._cached_features[is_exact] = {
                spec: CachedFeatures(self.feature_set, mean_spec, spec and select_precision(spec), is_exact)
                for spec in specs
            }
        return self._cached_features.get(is_exact, {})

    @contextmanager
    def open_sources(
        self, clips: list[Clip], cache: CachedSources, recorder: TimelineRecorder | None
    ) -> Iterator[list[ClipSources]]:
        """Yield each clip's sources, to be read in order. The weights are loaded only if `cache` lacks a clip."""
        hits = dict.fromkeys(clip.digest for clip in clips if is_cached(clip, cache))
        readers: ClipSources = {spec: BatchedCacheReader(features, list(hits)) for spec, features in cache.items()}
        uncached_clips = [clip for clip in clips if clip.digest not in hits]
        with closing(self.encode_clips(uncached_clips, recorder)) as batches, ExitStack() as stack:
            encoded = EncodedFeatures(batches, len(self.mean_spec.layers))
            sources: ClipSources = {self._encoded_frame_spec: encoded}
            if self._encoded_frame_spec and len(self.frame_specs) > 1:
                spool = stack.enter_context(FrameSpool(encoded, self._encoded_frame_spec))
                sources = {spec: FrameSelection(spool, spec) for spec in self.frame_specs}
            yield [readers if clip.digest in hits else sources for clip in clips]

    def encode_clips(
        self, clips: list[Clip], recorder: TimelineRecorder | None
    ) -> Generator[list[WindowFeatures], None, None]:
        """Yield batches of windows, each of which `recorder` also receives. Nothing runs before the first is read."""
        sources = [clip.source for clip in clips]
        batch_invariant = self.device == "cpu"  # a GPU would idle on one clip at a time
        projection = recorder.projection if recorder else None
        batches = encode_recordings(self.encoder, sources, self._encoded_frame_spec, batch_invariant, projection)  # type: ignore[arg-type]
        with closing(batches):
            for batch in batches:
                if recorder:
                    recorder.add_windows(batch)
                yield batch


def is_cached(clip: Clip, cache: CachedSources) -> bool:
    return bool(cache) and all(clip.digest in features for features in cache.values())


def _get_highest_precision(precisions: Iterable[Precision]) -> Precision:
    return min(precisions, key=lambda precision: precision.error_rank)
