"""Score new audio with a saved model."""

from collections.abc import Iterable
from copy import copy
from pathlib import Path

import numpy as np
import polars as pl

from calmos_cache.backbones.checkpoints import Checkpoint, find_checkpoint
from calmos_cache.common.arguments import StrPath, parse_names
from calmos_cache.common.precision import PrecisionPolicy
from calmos_cache.models.composite import read_target_models, select_target
from calmos_cache.models.config import ModelConfig, MultiTargetConfig, SingleTargetConfig
from calmos_cache.models.head import Head, HeadFactories
from calmos_cache.models.location import find_model_directory, find_target_directory
from calmos_cache.models.serialization import LandmarkCache
from calmos_cache.runtime.devices import resolve_devices, select_float64_device
from calmos_cache.runtime.torch_modes import limit_threads_after_fork
from calmos_cache.scoring.checkpoints import validate_checkpoints
from calmos_cache.scoring.inputs import Audio, Clip, find_clips
from calmos_cache.scoring.members import Member, Target
from calmos_cache.scoring.passes import ScoringPass
from calmos_cache.scoring.providers import connect_providers
from calmos_cache.scoring.table import ClipScores, ScoreColumns, collect_scores, require_all_scored
from calmos_cache.scoring.timeline import create_recorder, create_timeline_table
from calmos_cache.store.cache import Cache, get_cache_root, open_cache


class Model:
    """Trained heads with their backbones, from `load_model`. `config` is its model.json."""

    def __init__(
        self,
        directory: Path,
        checkpoints: list[Checkpoint],
        cache: Cache | None,
        device: str,
        policy: PrecisionPolicy,
        heads: HeadFactories | None,
    ) -> None:
        limit_threads_after_fork()
        self.directory, self.cache, self.device = directory, cache, device
        self.config, models = read_target_models(directory)
        head_device = select_float64_device(device)
        landmarks: LandmarkCache = {}
        self._targets = [
            Target(model, [Member(path, head_device, heads, landmarks) for path in model.members]) for model in models
        ]
        backbones = [backbone for member in self.members for backbone in member.config.backbones]
        validate_checkpoints(directory, backbones, checkpoints)
        connect_providers(self.members, checkpoints, cache, device, policy)

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the columns of `predict`, or none if the model gives one score."""
        return tuple(self.config.targets) if isinstance(self.config, MultiTargetConfig) else ()

    @property
    def target_configs(self) -> dict[ScoreColumns, SingleTargetConfig]:
        """Each target's model.json, by the columns that it has in the result of `score`."""
        columns = list(map(ScoreColumns.for_target, self.targets)) or [ScoreColumns()]
        return {names: target.model.config for names, target in zip(columns, self._targets, strict=True)}

    @property
    def members(self) -> list[Member]:
        return [member for target in self._targets for member in target.members]

    @property
    def head(self) -> Head:
        """The network of a model that has only one."""
        if not isinstance(self.config, ModelConfig):
            raise AttributeError(f"{self.directory} has several heads. They are in `members`.")
        return self.members[0].head

    @property
    def has_timeline(self) -> bool:
        return isinstance(self.config, ModelConfig) and self.head.is_affine

    def select_target(self, target: str | None = None) -> "Model":
        """Return the model of one target, by default the primary, which shares this one's weights."""
        selected = self._find_target(target)
        model = copy(self)
        model.directory, model.config, model._targets = selected.model.directory, selected.model.config, [selected]
        return model

    def _find_target(self, target: str | None) -> Target:
        name = select_target(self.directory, self.config, target)
        return self._targets[self.targets.index(name) if self.targets else 0]

    def predict(self, audio: Audio | Iterable[Audio], sample_rate: int | None = None) -> np.ndarray:
        """Like `score`, but return float64 [clips], or [clips, targets] if the model has `targets`.

        Raises:
            CalmosError: If any clip cannot be scored.
        """
        table = self.score(audio, sample_rate)
        require_all_scored(table)
        scores = [table.get_column(columns.score).to_numpy(writable=True) for columns in self.target_configs]
        return np.stack(scores, 1) if self.targets else scores[0]

    def score(self, audio: Audio | Iterable[Audio], sample_rate: int | None = None) -> pl.DataFrame:
        """Return a row per clip: `path`, and either `prediction`, `low`, `high` and `unfamiliar`, or `problem`.

        With `targets`, the first three are replaced by `NAME`, `NAME_low` and `NAME_high` for each target.

        Args:
            audio: Files, directories, tables, names of cached corpora, arrays or tensors of shape [samples] or
                [samples, channels], or pairs of an array and its sample rate.
            sample_rate: Of the arrays and tensors, in Hz.

        Raises:
            CalmosError: If a table, a directory or the backbone's weights cannot be read.
        """
        limit_threads_after_fork()
        return self.score_clips(find_clips(audio, sample_rate, self.cache)).table

    def predict_timeline(
        self, audio: Audio | Iterable[Audio], sample_rate: int | None = None, target: str | None = None
    ) -> pl.DataFrame:
        """Return the score over time: `path`, `time` in seconds and `score`, for each 0.1 s of each clip.

        The arguments are those of `score`, and `target` defaults to the primary one. A clip's scores are not clipped
        to the scale; their mean is its score before clipping.

        Raises:
            CalmosError: If the model is not linear in the time means, or any clip cannot be scored from its audio.
        """
        limit_threads_after_fork()
        clips = find_clips(audio, sample_rate, self.cache)
        scores = self.select_target(target).score_timelines(clips)
        require_all_scored(scores.table)
        return create_timeline_table(clips, scores.timelines)

    def score_clips(self, clips: list[Clip], same_precision: bool = False) -> ClipScores:
        """`same_precision` admits only cached features in the encoder's precision."""
        scoring = ScoringPass(self._targets, clips, self.device, same_precision)
        return collect_scores(scoring.clips, scoring.compute_results({}), {}, self.target_configs)

    def score_timelines(
        self, clips: list[Clip], same_precision: bool = False, encode_cached: bool = True
    ) -> ClipScores:
        """Like `score_clips`, with each scored clip's timeline for the primary target.

        The cache has no timelines, so a clip that is scored from it is also encoded if `encode_cached`, or has none.
        """
        target = self._find_target(None)
        target.model.require_single_head("A timeline")
        (member,) = target.members
        recorder = create_recorder(member.head, member.config, clips, self.device)
        scoring = ScoringPass(self._targets, clips, self.device, same_precision)
        results = scoring.compute_results({provider: recorder for provider, _ in member.inputs})
        timelines = scoring.create_timelines(member, recorder, encode_cached)
        return collect_scores(scoring.clips, results, timelines, self.target_configs)


def load_model(
    model: StrPath,
    backbone: StrPath | Iterable[StrPath] | None = None,
    device: str = "auto",
    precision: str = "auto",
    cache: StrPath | None = None,
    target: str | None = None,
    heads: HeadFactories | None = None,
) -> Model:
    """Return a saved model, ready to score audio. It can be pickled.

    Args:
        model: "default" or "fast", a model directory, or a Hugging Face id with an optional `@revision`.
        backbone: The directories or ids of its backbones' weights, if the Hub does not have them under the saved ids.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        precision: Of the backbones: "fp32", "bf16", "int8", or "auto" for that of the training features.
        cache: A cache to read features from. The default cache is used if it exists.
        target: The only target to score, of a model that has several.
        heads: The factories of the model's custom heads, by name, as passed to `probe`.

    Raises:
        CalmosError: If an argument is invalid, the model is missing or corrupt, or the weights are not the model's.
    """
    policy, device = PrecisionPolicy.parse(precision), resolve_devices(device)[0]
    directory = find_model_directory(model) if target is None else find_target_directory(model, target)
    checkpoints = list(map(find_checkpoint, parse_names(backbone or [])))
    feature_cache = open_cache(cache) if cache or get_cache_root().is_dir() else None
    return Model(directory, checkpoints, feature_cache, device, policy, heads)
