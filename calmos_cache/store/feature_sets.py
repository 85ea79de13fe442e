"""A feature set: the cached output of one backbone's weights and preprocessing, for any clips."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import msgspec
import polars as pl

from calmos_cache.backbones.checkpoints import Checkpoint, FeatureIdentity, find_checkpoint
from calmos_cache.common.arguments import StrPath, expand_user, parse_names
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.digests import compute_digest
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log, map_in_threads
from calmos_cache.store import files
from calmos_cache.store.files import IO_THREAD_COUNT, CorruptFileError, RemovedFileError, UnreadableFileError
from calmos_cache.store.layout import FeatureSpec, Tier
from calmos_cache.store.lookup import WindowIndex
from calmos_cache.store.provenance import read_backbone_clip_usage
from calmos_cache.store.shards import Shard

DESCRIPTION_FORMAT = 1
# Far above any backbone's. They bound what a reader allocates from a description alone.
_MAX_LAYER_COUNT, _MAX_WIDTH = 4096, 1 << 20


class _Description(msgspec.Struct, omit_defaults=True):
    """The stored form of a FeatureSet. docs/formats.md specifies it."""

    format: int
    name: str
    hub_id: str | None
    identity: FeatureIdentity
    layer_count: Annotated[int, msgspec.Meta(ge=1, le=_MAX_LAYER_COUNT)] = msgspec.field(name="layers")
    width: Annotated[int, msgspec.Meta(ge=1, le=_MAX_WIDTH)]
    min_sample_count: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = msgspec.field(name="shortest")
    clip_usage: dict[str, list[str]] | None = None


@dataclass(frozen=True)
class FeatureSet:
    """The same weights under two names are two instances, with one `id` and one `directory`."""

    root: Path  # of the cache
    name: str
    hub_id: str | None
    identity: FeatureIdentity
    layer_count: int
    width: int
    min_sample_count: int  # of the shortest clip that the backbone accepts
    # Clips whose labels a fine-tuned backbone was trained or selected on. They must never be scored as held out.
    training_clip_digests: frozenset[str] = field(default=frozenset(), repr=False)
    validation_clip_digests: frozenset[str] = field(default=frozenset(), repr=False)  # the subset without gradients
    format_version: int = field(default_factory=lambda: DESCRIPTION_FORMAT, compare=False, repr=False)
    _shards: dict[Tier, list[Shard]] = field(default_factory=dict, compare=False, repr=False)
    errors: dict[Path, Exception] = field(default_factory=dict, compare=False, repr=False)  # from opening shards

    @property
    def id(self) -> str:
        return self.identity.feature_set_id

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.id[:8]}"

    @property
    def directory(self) -> Path:
        return self.root / "features" / self.id

    @property
    def description_path(self) -> Path:
        return self.directory / f"{compute_digest(self.serialize_description())}.json"

    @property
    def clip_usage(self) -> ClipUsage:
        return ClipUsage(self.training_clip_digests - self.validation_clip_digests, self.validation_clip_digests)

    def add_clip_usage(self, usage: ClipUsage) -> "FeatureSet":
        """Return a copy that also lists the clips of `usage`."""
        usage |= self.clip_usage
        all_digests, validation_digests = usage.trained | usage.validated, usage.validated - usage.trained
        return replace(self, training_clip_digests=all_digests, validation_clip_digests=validation_digests)

    def serialize_description(self) -> bytes:
        usage = self.clip_usage.to_json() if self.training_clip_digests else None
        fields = self.name, self.hub_id, self.identity, self.layer_count, self.width, self.min_sample_count
        return files.serialize_document(_Description(self.format_version, *fields, usage))

    def write_description(self) -> None:
        files.write_if_absent(self.description_path, self.serialize_description())

    def is_unusable(self) -> pl.Expr:
        """Whether each clip of a revision was skipped or is too short."""
        return pl.col("skipped").is_not_null() | self.is_too_short()

    def is_too_short(self) -> pl.Expr:
        """Whether each clip of a revision yields no frame."""
        return pl.col("duration") * self.identity.sample_rate + 0.5 < self.min_sample_count

    def list_shards(self, tier: Tier) -> list[Shard]:
        """Return the readable shards as of the first call, most exact first and then by name."""
        if tier not in self._shards:
            shards, visited_paths = [], set[Path]()
            # Repeat until no path is new, since a concurrent rm moves clips from listed shards to new ones.
            while new_paths := set(files.list_content_files(self.directory / tier, ".h5")) - visited_paths:
                visited_paths |= new_paths
                for path in sorted(new_paths):
                    try:
                        with suppress(RemovedFileError):
                            shards.append(self.open_shard(path))
                    except (CorruptFileError, PermissionError) as error:
                        self.errors[path] = error
                        log.warning("%s", error)
            self._shards[tier] = sorted(shards, key=lambda shard: (shard.spec.error_ranks, shard.path.name))
        return self._shards[tier]

    def open_shard(self, path: Path, source_path: Path | None = None) -> Shard:
        return self.validate_shard(Shard(path, source_path))

    def validate_shard(self, shard: Shard) -> Shard:
        if shard.width != self.width or not all(layer in range(self.layer_count) for layer in shard.spec.layers):
            raise files.create_corruption_error(shard.path, f"its shape is not that of {self.name}")
        return shard

    def replace_shards(self, shards: Sequence[Shard]) -> "FeatureSet":
        """Return a copy that lists `shards` instead of the files in its directory."""
        by_tier = {tier: [shard for shard in shards if shard.spec.tier == tier] for tier in Tier}
        return replace(self, _shards=by_tier, errors={})

    def verify_checksums(self, tier: Tier, clips: Collection[str] | None) -> None:
        """Read the shards that contain any of `clips` (None: all), and exclude the corrupt ones from `list_shards`."""
        digests, corrupt_shards = set(clips or ()), set()
        shards = [shard for shard in self.list_shards(tier) if clips is None or not digests.isdisjoint(shard.clips)]

        def verify_shard(shard: Shard) -> None:
            try:
                shard.verify_checksums()
            except (CorruptFileError, RemovedFileError) as error:
                log.warning("%s", error)
                corrupt_shards.add(shard)

        sizes = [shard.byte_count for shard in shards]
        map_in_threads(f"Checking the cached {tier}", verify_shard, shards, IO_THREAD_COUNT, sizes)
        self._shards[tier] = [shard for shard in self.list_shards(tier) if shard not in corrupt_shards]

    def invalidate_shard_index(self) -> None:
        """Make the next `list_shards` read the directory again."""
        self._shards.clear()
        self.errors.clear()

    def index_windows(
        self, request: FeatureSpec, exact_precision: bool = False, digests: Sequence[str] | None = None
    ) -> WindowIndex:
        return WindowIndex(self.list_shards(request.tier), request, exact_precision, digests)


def parse_description(path: Path, data: bytes) -> FeatureSet:
    """`path` is the file's location in a cache; it need not exist yet."""
    with files.parse_document(path, data, _Description, DESCRIPTION_FORMAT) as description:
        version, *fields, usage = msgspec.structs.astuple(description)
        feature_set = replace(FeatureSet(path.parents[2], *fields), format_version=version)
        feature_set = feature_set.add_clip_usage(ClipUsage.from_json(usage))
        is_file_name = description.name.isprintable() and not set(description.name) & set("/\\")  # results use it
        if not is_file_name or feature_set.description_path != path or not 0 < feature_set.identity.sample_rate < 2**31:
            raise ValueError
        return feature_set


def read_descriptions(root: Path) -> tuple[list[FeatureSet], dict[Path, CorruptFileError]]:
    """Return the intact descriptions, and the error of each other one."""
    feature_sets, errors = [], {}
    for directory in files.list_feature_directories(root):
        for path in files.list_content_files(directory, ".json"):
            try:
                with suppress(RemovedFileError):
                    feature_sets.append(parse_description(path, files.read_cache_file(path)))
            except CorruptFileError as error:
                errors[path] = error
    return sorted(feature_sets, key=lambda entry: (entry.name, entry.id)), errors


def exclude_incomplete(feature_sets: list[FeatureSet], failed_paths: Iterable[Path]) -> list[FeatureSet]:
    """Omit the feature sets with a description that cannot be read: it may list a tuned backbone's training clips."""
    directories = {path.parent for path in failed_paths}
    return [entry for entry in feature_sets if entry.directory not in directories]


def list_feature_sets(root: Path) -> list[FeatureSet]:
    feature_sets, errors = read_descriptions(root)
    for error in errors.values():
        log.warning("%s", error)
    return exclude_incomplete(_merge_descriptions(feature_sets), errors)


def find_feature_set(root: Path, backbone: str) -> FeatureSet:
    """`backbone` is a name or a Hugging Face id, each with an optional `@id`, or the directory of the weights."""
    feature_sets, errors = read_descriptions(root)
    try:
        match = _match_backbone(_merge_descriptions(feature_sets), backbone, root)
    except CalmosError as error:
        raise CalmosError(" ".join(map(str, [error, *errors.values()]))) from None
    for path, file_error in errors.items():
        if path.parent == match.directory:
            raise CalmosError(f"{file_error} It describes {match.reference}, and may list its training clips.")
        if isinstance(file_error, UnreadableFileError):
            log.warning("%s", file_error)
        elif json.dumps(backbone).encode() in path.read_bytes():  # other weights may make the name ambiguous
            raise file_error
    if not match.training_clip_digests and Path(backbone).name != backbone:
        # The description may predate `clip_usage`. A model directory around the weights still identifies the clips.
        checkpoint = _find_local_checkpoint(backbone)
        if checkpoint and checkpoint.feature_set_id == match.id:
            return match.add_clip_usage(read_backbone_clip_usage(checkpoint, root))
    return match


def select_feature_sets(
    feature_sets: list[FeatureSet], backbones: StrPath | Iterable[StrPath] | None, location: Path | str
) -> list[FeatureSet]:
    """Return the entries for `backbones`, under all their names. None selects all; an empty name is an error."""
    if backbones is None:
        return feature_sets
    ids = {_match_backbone(feature_sets, backbone, location).id for backbone in parse_names(backbones) or [""]}
    return [entry for entry in feature_sets if entry.id in ids]


def _merge_descriptions(feature_sets: list[FeatureSet]) -> list[FeatureSet]:
    """Return the entries that have a `means/` directory, once per name, with all training clips known for their id."""
    usages: dict[str, ClipUsage] = defaultdict(ClipUsage)
    for entry in feature_sets:
        usages[entry.id] |= entry.clip_usage
    merged = dict.fromkeys(entry.add_clip_usage(usages[entry.id]) for entry in feature_sets)
    return [entry for entry in merged if (entry.directory / Tier.MEANS).is_dir()]


def _match_backbone(feature_sets: list[FeatureSet], backbone: str, location: Path | str) -> FeatureSet:
    def filter_by_name(name: str, id_prefix: str = "") -> list[FeatureSet]:
        named = [entry for entry in feature_sets if name in (entry.name, entry.hub_id)]
        return [entry for entry in named if entry.id.startswith(id_prefix)]

    matches = filter_by_name(backbone) or filter_by_name(*backbone.rsplit("@", 1))
    if not matches and Path(backbone).name != backbone:
        if checkpoint := _find_local_checkpoint(backbone):
            matches = [entry for entry in feature_sets if entry.id == checkpoint.feature_set_id]
            matches.sort(key=lambda entry: entry.name != checkpoint.name)
        elif matches := [entry for entry in filter_by_name(Path(backbone).name) if not entry.hub_id]:
            log.warning("%s contains no weights to check; taking the cached %s.", backbone, matches[0].name)
    choices = ", ".join(dict.fromkeys(entry.reference for entry in matches or feature_sets)) or "none yet"
    if not matches:
        remedy = "Run extract to add them."
        raise CalmosError(f"The cache {location} has no features from {backbone!r}. It has {choices}. {remedy}")
    if len({entry.id for entry in matches}) > 1:
        raise CalmosError(f"{backbone!r} names several sets of weights in {location}. Give one of {choices}.")
    return matches[0]


def _find_local_checkpoint(directory: str) -> Checkpoint | None:
    with suppress(CalmosError):  # the weights may have been deleted
        if (expand_user(directory) / "config.json").is_file():
            return find_checkpoint(directory)
    return None
