"""A backbone's checkpoint, and the feature set that it has or would have in a cache."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from calmos_cache.backbones.checkpoints import Checkpoint, find_checkpoint
from calmos_cache.common.precision import Precision
from calmos_cache.store.feature_sets import FeatureSet, read_descriptions
from calmos_cache.store.provenance import read_backbone_clip_usage

if TYPE_CHECKING:  # a run that finds everything cached imports neither torch nor transformers
    from calmos_cache.backbones.encoder import Encoder, EncoderShape


@dataclass
class Backbone:
    checkpoint: Checkpoint
    precision: Precision  # reading `shape` raises if the model does not support it
    load_seconds: float  # spent so far on identifying and loading the model
    _preloaded: "dict[tuple[str, Precision], Encoder]" = field(default_factory=dict, repr=False)

    @cached_property
    def shape(self) -> "EncoderShape":
        start_time = time.perf_counter()
        from calmos_cache.backbones.loading import read_shape

        shape = read_shape(self.checkpoint, self.precision)
        self.load_seconds += time.perf_counter() - start_time
        return shape

    def preload_encoder(self, device: str, precision: Precision) -> None:
        """Load the encoder that the next `load_encoder` with these arguments returns."""
        self._preloaded = {(device, precision): self.load_encoder(device, precision)}

    def load_encoder(self, device: str, precision: Precision) -> "Encoder":
        if encoder := self._preloaded.pop((device, precision), None):
            return encoder
        start_time = time.perf_counter()
        from calmos_cache.backbones.loading import load_encoder
        from calmos_cache.runtime.torch_modes import disable_autocast

        with disable_autocast():
            encoder = load_encoder(self.checkpoint, device, precision)
        self.load_seconds += time.perf_counter() - start_time
        return encoder

    def load_feature_set(self, root: Path) -> FeatureSet:
        """Return it with a fresh shard index. torch is imported only if the cache does not describe it."""
        checkpoint = self.checkpoint
        entries = [entry for entry in read_descriptions(root)[0] if entry.id == checkpoint.feature_set_id]
        cached_dimensions = set(map(get_dimensions, entries))
        dimensions = cached_dimensions.pop() if len(cached_dimensions) == 1 else get_dimensions(self.shape)
        usage = read_backbone_clip_usage(checkpoint, root)
        for entry in entries:
            usage |= entry.clip_usage
        feature_set = FeatureSet(root, checkpoint.name, checkpoint.hub_id, checkpoint.feature_identity, *dimensions)
        return feature_set.add_clip_usage(usage)


def find_backbone(name: str, precision: Precision = Precision.FP32) -> Backbone:
    """`name` is a short name, a Hugging Face id or a directory."""
    start_time = time.perf_counter()
    return Backbone(find_checkpoint(name), precision, time.perf_counter() - start_time)


def get_dimensions(description: "EncoderShape | FeatureSet") -> tuple[int, int, int]:
    """Return the layer count, the width and the minimum sample count."""
    return description.layer_count, description.width, description.min_sample_count
