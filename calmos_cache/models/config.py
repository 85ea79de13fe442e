"""The schema of model.json."""

from collections.abc import Mapping
from typing import Annotated, Optional

import msgspec
from msgspec import Meta, Struct, field

from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.precision import Precision, get_lowest_precision
from calmos_cache.corpora.targets import find_name_error
from calmos_cache.evaluation.results import ResultRow
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.layout import parse_label_precision
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import FitDetails

# A model is written in the lowest format that has its fields: 2 adds `max_layer` and `prior`; 3 adds composites,
# and `landmark_weights`.
MODEL_FORMAT = 3
_OMITTED_IF_NONE = (
    "target",
    "head",
    "partition",
    "fold_unit",
    "statistics",
    "clip_usage",
    "max_layer",
    "prior",
    "default_precision",
    "prefers_int8",
    "landmark_weights",
)

# These bounds reject NaN, and any value whose sums or allocations would overflow.
_Finite = Annotated[float, Meta(ge=-1e30, le=1e30)]
_MAX_FRAME_COUNT = 1 << 31


class BackboneEntry(Struct, frozen=True):
    id: str  # of the feature set
    name: str
    hub_id: str | None
    identity: Mapping[str, object]  # what `id` is the digest of; never interpreted here
    layer_count: Annotated[int, Meta(ge=1, le=4096)] = field(name="layers")
    width: Annotated[int, Meta(ge=1)]
    min_sample_count: Annotated[int, Meta(ge=1)] = field(name="shortest")
    tuned_from: str | None = None  # the id before fine-tuning

    @classmethod
    def from_feature_set(cls, entry: FeatureSet) -> "BackboneEntry":
        identity = msgspec.to_builtins(entry.identity)
        return cls(entry.id, entry.name, entry.hub_id, identity, entry.layer_count, entry.width, entry.min_sample_count)


class PredictionInterval(Struct, frozen=True):
    coverage: float
    radius: Annotated[float, Meta(ge=0, le=1e30)] | None  # on the model's scale
    clip_count: int = field(name="clips")
    unit_count: int | None = field(default=None, name="units")
    reason: str | None = None  # why `radius` is None


class FeatureProvenance(Struct, frozen=True, omit_defaults=True):
    """The cached features that a fit read: means or frames, or neither for fine-tuning."""

    means: list[dict[str, int]] = []  # per backbone, clip counts under keys such as "bf16 means"
    frames: list[str] = []  # their precisions
    sampled: int | msgspec.UnsetType | None = msgspec.UNSET  # frames per clip; None for all
    dtype: str | None = None  # of the frames

    def get_precisions(self) -> list[Precision]:
        """Return the lowest precision for each backbone."""
        keys_by_backbone = [self.frames] if self.frames else list(map(list, self.means))
        return [get_lowest_precision(map(parse_label_precision, keys)) for keys in keys_by_backbone]


class PriorEntry(Struct, frozen=True, omit_defaults=True):
    """The model that another was adapted from. The fields after `name` and `digest` describe its head."""

    name: str
    digest: str  # of its model.json
    method: str
    layer_count: int  # from layer 0, including those that its own prior reads
    layer: int | None = None
    max_layer: int | None = None
    landmark_count: int | None = None
    prior: Optional["PriorEntry"] = None

    @classmethod
    def from_config(cls, config: "ModelConfig", digest: str) -> "PriorEntry":
        layers = config.get_layer_count(config.backbones[0]), config.layer, config.max_layer
        return cls(config.name, digest, config.method, *layers, config.details.landmark_count, config.prior)

    @property
    def layers(self) -> range:
        """The layers whose means its head takes."""
        return range(self.layer or 0, self.layer_count)


class ModelDescription(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The cell that produced a model. The fields after `revisions` are informational."""

    name: str
    corpus: str
    method: str
    layer: int | None  # None if several are read
    max_layer: int | None = None  # the last of those several; None for the backbone's last
    prior: PriorEntry | None = None  # of `probe --from`; it may read layers after `max_layer`
    scale: tuple[_Finite, _Finite]
    recipe: Recipe
    features_from: FeatureProvenance
    protocol: str
    case: str | None
    where: list[str]
    unseen: list[str]
    folds: int
    revisions: dict[str, str]
    target: str | None = None  # None for a single-target corpus
    head: str | None = None  # the fingerprint of a custom head, whose name is `method`
    revision: str = ""
    pinned: list[str] = []
    labels: str = ""
    trained_on: str = ""
    corpora: dict[str, str] = {}
    backbone: str = ""
    backbone_names: list[str] = []
    feature_sets: list[str] = []
    variant: str = ""
    partition: str | None = None
    fold_unit: str | None = None
    statistics: int | None = None
    start: str | None = None
    version: str = ""
    seed: int | None = None
    device: str = ""
    seconds: float = 0
    notes: list[str] = []

    def __post_init__(self) -> None:
        if not self.scale[0] < self.scale[1]:
            raise ValueError(f"`scale` cannot be {self.scale}")


class ModelConfig(ModelDescription, frozen=True, kw_only=True, forbid_unknown_fields=False):
    details: FitDetails  # its keys are stored at the top level
    backbones: list[BackboneEntry]
    frame_dtype: str | None  # of the training frames, so that new audio is rounded identically
    calibration: tuple[_Finite, _Finite]  # gain and offset
    interval: PredictionInterval
    metrics: list[ResultRow]
    weights: str  # the digest of model.safetensors, since a crash can occur between the two writes
    clip_usage: ClipUsage | None = None  # of a head that --from accepts, with those of the models that it came from
    default_precision: Precision | None = None  # for --precision auto, if not that of the training features
    prefers_int8: bool | None = None  # whether auto encodes in int8 on an x86 CPU
    landmark_weights: str | None = None  # the digest of landmarks.safetensors, which a kernel's targets share

    @classmethod
    def from_json(cls, content: Mapping[str, object]) -> "ModelConfig":
        """Raises ValueError if `content` violates the schema."""
        config = msgspec.convert({**content, "details": content}, cls)
        if not config.backbones or len(config.get_training_precisions()) != len(config.backbones):
            raise ValueError("`backbones` does not match `features_from`")
        for layer in (config.layer, config.max_layer, config.prior.layer_count - 1 if config.prior else None):
            if not all(0 <= (layer or 0) < backbone.layer_count for backbone in config.backbones):
                raise ValueError(f"its backbone has no layer {layer}")
        if not 0 <= (config.sampled_frame_count or 0) < _MAX_FRAME_COUNT:
            raise ValueError(f"`frames` cannot be {config.sampled_frame_count}")
        return config

    def to_json(self) -> dict[str, object]:
        version = 1 if self.max_layer is None and self.prior is None else 2
        return _encode_config(self, MODEL_FORMAT if self.landmark_weights else version)

    def get_layer_count(self, backbone: BackboneEntry) -> int:
        """Return how many of `backbone`'s layers, from layer 0, must be computed for this model."""
        last_layer = self.max_layer if self.layer is None else self.layer
        layer_count = backbone.layer_count if last_layer is None else last_layer + 1
        return max(layer_count, self.prior.layer_count if self.prior else 0)

    def get_prior_config(self) -> "ModelConfig":
        """Return this config with the fields that describe the head replaced by those of `prior`."""
        assert self.prior
        fields = {name: getattr(self.prior, name) for name in ("method", "layer", "max_layer", "prior")}
        return msgspec.structs.replace(self, **fields, details=FitDetails(landmark_count=self.prior.landmark_count))

    @property
    def min_sample_count(self) -> int:
        """At 16 kHz, of a clip that every backbone can encode."""
        return max(backbone.min_sample_count for backbone in self.backbones)

    @property
    def sampled_frame_count(self) -> int | None:
        """The frames per clip that the head was trained on, or None for all."""
        return self.details.sampled_frame_count or None

    def get_training_precisions(self) -> list[Precision]:
        """Return, for each backbone, the lowest precision of the features that the head was trained on."""
        return self.features_from.get_precisions() or [Precision(self.recipe.precision)]


class MemberEntry(Struct, frozen=True):
    name: str
    digest: str  # of its model.json, which has the digest of its weights
    weight: _Finite


class EnsembleConfig(ModelDescription, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """The score is `offset` plus the weighted sum of the members' scores, clipped to `scale`."""

    members: Annotated[list[MemberEntry], Meta(min_length=1)]  # in members/0/, members/1/, ...
    offset: _Finite
    interval: PredictionInterval
    metrics: list[ResultRow]
    clip_usage: ClipUsage | None = None  # the union of the members'

    def to_json(self) -> dict[str, object]:
        return _encode_config(self, MODEL_FORMAT)


class MultiTargetConfig(Struct, frozen=True, kw_only=True):
    """A model for each of `targets`, in targets/NAME/. The fields after `clip_usage` are those of its members."""

    targets: list[str]
    primary_target: str  # used where a single score is needed
    clip_usage: ClipUsage | None = None  # the union of the members'
    name: str
    corpus: str
    trained_on: str
    case: str | None
    backbone: str
    backbone_names: list[str]
    method: str
    variant: str

    def __post_init__(self) -> None:
        if self.primary_target not in self.targets:
            raise ValueError("`targets` does not include `primary_target`")
        if error := find_name_error(self.targets):  # a name is also a path, which must not leave the directory
            raise ValueError(error)

    def to_json(self) -> dict[str, object]:
        return _encode_config(self, MODEL_FORMAT)


SingleTargetConfig = ModelConfig | EnsembleConfig
AnyModelConfig = SingleTargetConfig | MultiTargetConfig


def decode_config(content: Mapping[str, object]) -> AnyModelConfig:
    """Raises ValueError if `content` violates the schema."""
    if "targets" in content:
        return msgspec.convert(content, MultiTargetConfig)
    if "members" in content:
        return msgspec.convert(content, EnsembleConfig)
    return ModelConfig.from_json(content)


def _encode_config(config: AnyModelConfig, version: int) -> dict[str, object]:
    content = {"format": version, **msgspec.to_builtins(config)}
    if isinstance(config, ModelDescription):
        content["recipe"] = config.recipe.settings
    content |= content.pop("details", {})
    content["clip_usage"] = config.clip_usage.to_json() if config.clip_usage else None
    return {key: value for key, value in content.items() if value is not None or key not in _OMITTED_IF_NONE}
