"""The frame shards that a pipeline extracted, so that --drop-frames removes no others."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from rich.filesize import decimal

from calmos_cache.common.digests import compute_digest
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import require_known_format, write_atomically
from calmos_cache.common.progress import log
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.layout import FeatureSpec, Tier
from calmos_cache.store.removal import Removal
from calmos_cache.store.shards import Shard

_FORMAT_VERSION = 1


class _PendingExtraction(msgspec.Struct):
    existing_shards: set[str] = msgspec.field(name="before")
    layers: tuple[int, ...]
    sampled: int | None
    clips: set[str]

    def is_source_of(self, shard: Shard) -> bool:
        has_same_spec = (shard.spec.layers, shard.spec.sampled) == (self.layers, self.sampled)
        return has_same_spec and shard.path.name not in self.existing_shards and self.clips.issuperset(shard.clips)


class _ManifestFile(msgspec.Struct):
    shards: set[str]
    pending: _PendingExtraction | None = msgspec.field(name="claim")
    format: int = 1  # absent in the earliest files


class ShardManifest:
    """A file in `--out` for one feature set in one cache. It lists the extracted shards and a pending extraction."""

    def __init__(self, output_directory: Path, feature_set: FeatureSet) -> None:
        self.feature_set = feature_set
        self.path = output_directory / "extracted" / f"{compute_digest(bytes(feature_set.directory.resolve()))}.json"

    @contextmanager
    def track_extraction(self, spec: FeatureSpec, clip_digests: Iterable[str]) -> Iterator[None]:
        """The pending extraction is recorded first, so that its shards can be identified after a kill."""
        existing_shards = {shard.path.name for shard in self._list_shards()}
        self._update_file(_PendingExtraction(existing_shards, spec.layers, spec.sampled, set(clip_digests)))
        try:
            yield
        finally:
            self._update_file(None)

    def remove_shards(self) -> None:
        """Remove by shard, not by clip, so that other frames of the same clips remain."""
        if names := self._read_shard_names():
            removal = Removal(self.feature_set.root)
            removal.add_files(shard.path for shard in self._list_shards() if shard.path.name in names)
            log.info("Freed %s of %s's frames.", decimal(removal.carry_out()), self.feature_set.name)
            self.path.unlink()

    def _read_shard_names(self) -> set[str]:
        if not self.path.exists():
            return set()
        try:
            manifest = msgspec.json.decode(self.path.read_bytes(), type=_ManifestFile)
        except msgspec.DecodeError as error:
            raise CalmosError(f"Cannot read {self.path}: {error}. Delete it; its frames then stay cached.") from error
        require_known_format(self.path, manifest.format, _FORMAT_VERSION)
        if manifest.pending:
            manifest.shards |= {shard.path.name for shard in filter(manifest.pending.is_source_of, self._list_shards())}
        return manifest.shards

    def _list_shards(self) -> list[Shard]:
        self.feature_set.invalidate_shard_index()
        return self.feature_set.list_shards(Tier.FRAMES)

    def _update_file(self, pending: _PendingExtraction | None) -> None:
        manifest = _ManifestFile(self._read_shard_names(), pending, _FORMAT_VERSION)
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(manifest, order="deterministic"))
