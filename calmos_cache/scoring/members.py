"""Saved heads on features -> calibrated scores, and their combination into a target's score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from calmos_cache.models.composite import TargetModel
from calmos_cache.models.config import EnsembleConfig
from calmos_cache.models.head import HeadFactories
from calmos_cache.models.serialization import LandmarkCache, read_model, read_outlier_detector
from calmos_cache.scoring.features import ClipSources, FeatureProvider, FeatureRequest
from calmos_cache.training.task import calibrate_outputs

HEAD_BATCH_SIZE = 32  # for a head that reads means; batches are padded to it, so that its kernels never change


class Member:
    """One saved head, on `device`. `connect_providers` fills `inputs`, with an entry for each of its backbones."""

    def __init__(
        self, directory: Path, device: torch.device, heads: HeadFactories | None, landmarks: LandmarkCache
    ) -> None:
        self.head, self.config = read_model(directory, heads, landmarks)
        self.directory, self.device = directory, device
        self.head.to(device)
        self.outlier_detector = read_outlier_detector(directory)
        self.frame_layers = self.head.input_spec.get_frame_layers(
            self.config.layer, self.config.backbones[0].layer_count
        )
        self.inputs: list[tuple[FeatureProvider, FeatureRequest]] = []

    def score_frames(self, windows: Iterable[np.ndarray]) -> float:
        return float(self.head.score_clip(torch.from_numpy(x).to(self.device).float() for x in windows))

    def score_means(self, means: Sequence[np.ndarray]) -> list[float]:
        """`means` holds each backbone's [clips, layers, width], for at most HEAD_BATCH_SIZE clips."""
        clip_count = len(means[0])
        rows = np.arange(HEAD_BATCH_SIZE)
        rows[clip_count:] = 0
        layers = slice(self.config.layer, None)  # the means end at the model's layer, if it has one
        batches = [values[:, layers].swapaxes(0, 1).take(rows, 1) for values in means]
        outputs = self.head(*(torch.from_numpy(batch).to(self.device) for batch in batches))
        return outputs[0, :clip_count].tolist()


class MemberOutputs:
    """Accumulates a member's raw `outputs` and its `distances` from the training clips, in the order of the clips."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self.outputs: list[float] = []
        self.distances: list[float] = []

    def add_frames(self, digest: str, sources: Mapping[FeatureProvider, ClipSources]) -> None:
        provider, request = self._member.inputs[0]
        if request.frame_spec:
            self.outputs.append(self._member.score_frames(sources[provider][request.frame_spec].iterate_frames(digest)))

    def add_means(self, means_by_provider: Mapping[FeatureProvider, np.ndarray]) -> None:
        """Each provider's means are [clips, layers, width], for at most HEAD_BATCH_SIZE clips."""
        means = [means_by_provider[provider][:, : request.layer_count] for provider, request in self._member.inputs]
        self.distances += self._member.outlier_detector.compute_distance(means).tolist()
        if not self._member.frame_layers:
            self.outputs += self._member.score_means(means)


@dataclass(frozen=True)
class Target:
    """The members that give one score."""

    model: TargetModel
    members: Sequence[Member]

    def compute_scores(self, results: Mapping[Member, MemberOutputs]) -> np.ndarray:
        config = self.model.config
        scores = [
            calibrate_outputs(np.array(results[member].outputs), member.config.calibration, config.scale)
            for member in self.members
        ]
        if not isinstance(config, EnsembleConfig):
            return scores[0]
        # Not a matrix product, whose rounding depends on the other clips.
        terms = (entry.weight * member_scores for entry, member_scores in zip(config.members, scores, strict=True))
        return np.clip(config.offset + sum(terms), *config.scale)
