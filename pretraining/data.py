"""Encode the rated corpora and their degraded copies, and load them as matrices."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import soundfile
import torch
from torch import Tensor

from calmos_cache import extract, open_cache
from calmos_cache.audio.arrays import convert_array
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.backbones.loading import load_backbone, load_encoder
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.precision import Precision
from calmos_cache.corpora.reader import Corpus, TableOptions, read_corpus
from calmos_cache.store.features import Features
from calmos_cache.training.task import TRAINING_SCALE, rescale_scores
from pretraining.bursts import CONTRAST_TARGETS, MIN_CLIP_SECONDS, compute_burst_contrasts
from pretraining.copies import write_degraded_copies

BACKBONE = "w2v-bert-2.0"
BLOCK_COUNT = 12  # left-out accuracy stops rising well before this
_MAX_BURST_CLIP_SECONDS = 6


@dataclass(frozen=True)
class Source:
    name: str  # of its directory
    options: TableOptions
    copy_count: int = 0  # 0 for a corpus that only validates
    burst_count: int = 0


SOURCES = [
    Source("bvcc", TableOptions(), 640, 26),
    Source("codec-mushra", TableOptions(scale=(0, 100)), 220, 6),
    Source("p835-noise", TableOptions(columns={"mos": "OVRL"}), 60, 4),
    Source("brspeech-sample", TableOptions()),  # its terms do not allow training
]


@dataclass(frozen=True)
class Constraints:
    """Synthetic targets for differences of scores, on TRAINING_SCALE."""

    differences: Tensor  # of means: [rows, layers, width]
    targets: Tensor  # [rows]


@dataclass(frozen=True)
class RatedCorpus:
    name: str
    revision: str  # of its labels
    clips: pl.DataFrame  # as in `Features.clips`, with `file`
    means: Tensor  # [clips, layers, width]
    scores: Tensor  # [clips], on TRAINING_SCALE
    copies: Constraints | None = None  # this and the next are None for a corpus that only validates
    bursts: Constraints | None = None


def load_corpora(corpora_directory: Path, work_directory: Path) -> list[RatedCorpus]:
    """Audio that an earlier run encoded into `work_directory` is not encoded again."""
    backbone = work_directory / f"first-{BLOCK_COUNT}-blocks"
    if not (backbone / "config.json").exists():
        load_backbone(find_checkpoint(BACKBONE), BLOCK_COUNT).save(backbone, ClipUsage())
    return [_load_corpus(source, corpora_directory / source.name, backbone) for source in SOURCES]


def _load_corpus(source: Source, directory: Path, backbone: Path) -> RatedCorpus:
    corpus, features = read_corpus(directory, source.options), _extract_features(directory, source.options, backbone)
    clips = features.clips.join(corpus.clips["id", "file"], on="id", maintain_order="left")
    means = torch.from_numpy(features.mean)
    scores = torch.from_numpy(rescale_scores(clips["mos"].to_numpy(), corpus.scale, TRAINING_SCALE)).float()
    if not source.copy_count:
        return RatedCorpus(source.name, features.revision.id, clips, means, scores)

    copies_directory = backbone.with_name(f"{source.name}-copies")
    copies = write_degraded_copies(corpus, source.copy_count, copies_directory)
    copy_features = _extract_features(copies_directory, TableOptions(), backbone)
    copy_means = torch.from_numpy(copy_features.mean[[copy_features.ids.index(id) for id in copies["id"]]])
    rows = [features.ids.index(id) for id in copies["source"]]
    losses = (scores[rows] - TRAINING_SCALE[0]) * (1 - copies["retained"].to_torch().float())
    constraints = Constraints(copy_means - means[rows], -losses), _compute_bursts(corpus, source.burst_count, backbone)
    return RatedCorpus(source.name, features.revision.id, clips, means, scores, *constraints)


def _extract_features(directory: Path, options: TableOptions, backbone: Path) -> Features:
    cache = backbone.with_name("cache")
    extract(
        directory,
        backbone,
        cache=cache,
        precision=Precision.FP32,
        frames="none",
        scale=options.scale,
        column=options.columns,
        skip_missing=True,  # BVCC's archive lacks the Blizzard Challenge clips
    )
    return open_cache(cache).features(directory.name, backbone.name)


def _compute_bursts(corpus: Corpus, clip_count: int, backbone: Path) -> Constraints:
    """Use the best-rated clips."""
    memo_path = backbone.with_name(f"{corpus.name}-bursts-{clip_count}.npy")
    if not memo_path.exists():
        files = corpus.clips.drop_nulls("file").sort("mos", "id", descending=[True, False])["file"]
        paths = [path for path in files if MIN_CLIP_SECONDS <= soundfile.info(path).duration <= _MAX_BURST_CLIP_SECONDS]
        waveforms = [convert_array(*soundfile.read(path, dtype="float32")) for path in paths[:clip_count]]
        encoder = load_encoder(find_checkpoint(str(backbone)), "cpu", Precision.FP32)
        np.save(memo_path, compute_burst_contrasts(encoder, waveforms))
    contrasts = torch.from_numpy(np.load(memo_path))
    return Constraints(contrasts.flatten(0, 1), torch.from_numpy(CONTRAST_TARGETS).float().repeat(len(contrasts)))
