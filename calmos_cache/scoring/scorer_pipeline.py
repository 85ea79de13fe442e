"""Waveform tensors -> scores, as `predict` computes them in float32, but differentiable."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from calmos_cache.audio.loading import compute_window_lengths
from calmos_cache.backbones.autograd import FrozenKernels
from calmos_cache.backbones.checkpoints import Checkpoint
from calmos_cache.backbones.encoder import Encoder
from calmos_cache.backbones.loading import load_encoder, load_packed_encoder
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.constants import MFCC
from calmos_cache.common.precision import Precision
from calmos_cache.extraction.encode import BATCH_FRAME_LIMITS
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.head import Head
from calmos_cache.models.pooling import sum_segments
from calmos_cache.runtime.devices import copy_to_device, select_float64_device
from calmos_cache.scoring.scorer_head import ScoreHead, replace_values
from calmos_cache.store.layout import Dtype, count_sampled_frames, select_frame_indices


@dataclass(frozen=True)
class _Window:
    clip_index: int
    index: int
    window_count: int  # of its clip
    samples: Tensor


class ScorePipeline:
    """A model's encoders and a copy of its head, on one device. Scoring changes none of their weights."""

    def __init__(
        self, head: Head, config: ModelConfig, checkpoints: Sequence[Checkpoint], device: torch.device
    ) -> None:
        self.config, self.head_device = config, select_float64_device(device)
        self.score_head = ScoreHead(deepcopy(head), config).to(self.head_device).requires_grad_(False)
        self.frame_layers = head.input_spec.get_frame_layers(config.layer, config.backbones[0].layer_count)
        self.encoders = [
            _load_frozen_encoder(checkpoint, config.get_layer_count(backbone) - 1, device)
            for backbone, checkpoint in zip(config.backbones, checkpoints, strict=True)
        ]

    def score_clips(self, clips: Sequence[Tensor]) -> Tensor:
        """Waveforms at 16 kHz -> scores [clips]."""
        if not self.frame_layers:
            return self.score_head(*(_compute_means(encoder, clips).to(self.head_device) for encoder in self.encoders))
        groups = groupby(self._iterate_frames(clips), lambda pair: pair[0].clip_index)
        outputs = [self.score_head.head.score_clip(frames for _, frames in group) for _, group in groups]
        return self.score_head.calibrate_outputs(torch.stack(outputs))

    def _iterate_frames(self, clips: Sequence[Tensor]) -> Iterator[tuple[_Window, Tensor]]:
        """Yield each window with the head's input [layers, frames, width]."""
        for windows, packing, states in _encode_clips(self.encoders[0], clips):
            layers = torch.stack([state for layer, state in enumerate(states) if layer in self.frame_layers])
            for window, frames in zip(windows, layers.split(packing.lengths.tolist(), 1), strict=True):
                yield window, self._select_frames(window, frames).to(self.head_device)

    def _select_frames(self, window: _Window, frames: Tensor) -> Tensor:
        """Sample and quantize as the cache did for training.

        Rounding to float16 is omitted: it barely moves a score, and would make it a step function of the waveform.
        """
        if sampled := self.config.sampled_frame_count:
            count = count_sampled_frames(frames.shape[1], sampled, window.index, window.window_count)
            frames = frames.index_select(1, copy_to_device(select_frame_indices(frames.shape[1], count), frames.device))
        if self.config.frame_dtype != Dtype.INT8 or not frames.numel():
            return frames
        values = frames.detach()
        scales = values.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
        return replace_values(frames, (values / scales).round() * scales)


def _load_frozen_encoder(checkpoint: Checkpoint, max_layer: int, device: torch.device) -> Encoder:
    if checkpoint.hub_id == MFCC:  # it has no weights, and is differentiable as it is
        return load_encoder(checkpoint, str(device), Precision.FP32)
    return load_packed_encoder(checkpoint, FrozenKernels(device), max_layer, "load_scorer")


def _compute_means(encoder: Encoder, clips: Sequence[Tensor]) -> Tensor:
    """Return [layers, clips, width]: the means over all frames of a clip's windows."""
    rows, window_counts = [], []  # a row has a window's sums for all layers, then its frame count
    for windows, packing, states in _encode_clips(encoder, clips):
        rows.append(torch.cat([*map(packing.sum, states), packing.device_lengths[:, None]], 1))
        window_counts += [window.window_count for window in windows if window.index == 0]
    totals = sum_segments(torch.cat(rows), window_counts)
    return (totals[:, :-1] / totals[:, -1:]).unflatten(1, (-1, encoder.shape.width)).transpose(0, 1)


def _encode_clips(
    encoder: Encoder, clips: Sequence[Tensor]
) -> Iterator[tuple[list[_Window], Packing, Iterator[Tensor]]]:
    """Yield each batch's windows, packing and layers. Without gradients, memory does not grow with the input."""
    for windows in _batch_windows(encoder, clips):
        yield windows, *encoder.encode(encoder.pack_tensors([window.samples for window in windows]))


def _batch_windows(encoder: Encoder, clips: Sequence[Tensor]) -> list[list[_Window]]:
    batches: list[list[_Window]] = []
    capacity = 0
    for clip_index, clip in enumerate(clips):
        lengths = compute_window_lengths(len(clip), encoder.shape.segment_length)
        for index, samples in enumerate(clip.split(lengths)):
            frame_count = encoder.shape.count_frames(len(samples))
            if frame_count > capacity:
                batches.append([])
                capacity = BATCH_FRAME_LIMITS["cuda" if encoder.device.type == "cuda" else "cpu"]
            batches[-1].append(_Window(clip_index, index, len(lengths), samples))
            capacity -= frame_count
    return batches
