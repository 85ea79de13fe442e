"""The interface of all encoders, and the base class of the packed ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calmos_cache.backbones.kernels import IDENTITY, Block, Kernels, Layer
from calmos_cache.backbones.packing import Packing


@dataclass(frozen=True)
class EncoderShape:
    layer_count: int  # hidden states, layer 0 included
    width: int
    hop_length: int  # samples between frames
    min_sample_count: int  # of an input that gives one frame
    segment_length: int = 1  # samples; a long clip's windows begin at multiples of this
    padding_multiple: int = 1  # samples; a window is computed as if it were a multiple of this long

    def count_frames(self, sample_count: int) -> int:
        """Frames that a window occupies in a batch."""
        return -(-(sample_count + -sample_count % self.padding_multiple) // self.hop_length)


@dataclass(frozen=True)
class WaveformBatch:
    """Concatenated waveforms. Each starts at a row of `samples`, and its last row is padded with zeros."""

    samples: Tensor  # float32 [rows, row length]
    packing: Packing  # of those rows
    sample_counts: np.ndarray  # [waveforms], without padding

    def __len__(self) -> int:
        return len(self.sample_counts)


class Encoder:
    def __init__(self, shape: EncoderShape, kernels: Kernels) -> None:
        self.shape, self.kernels, self.device = shape, kernels, kernels.device
        self.row_length, self.input_device = shape.padding_multiple, kernels.device  # of its WaveformBatch

    def pack_waveforms(self, waveforms: Sequence[np.ndarray]) -> WaveformBatch:
        """Concatenate float32 16 kHz waveforms in this encoder's layout, and start their upload."""
        row_length, device = self.row_length, self.input_device
        sample_counts = np.array([len(waveform) for waveform in waveforms])
        packing = Packing(-(-sample_counts // row_length), device)
        samples = torch.empty(packing.row_count * row_length, pin_memory=device.type == "cuda")
        zeros = np.zeros(row_length, np.float32)
        arrays = [array for waveform in waveforms for array in (waveform, zeros[: -len(waveform) % row_length])]
        np.concatenate(arrays, out=samples.numpy())
        return WaveformBatch(samples.to(device, non_blocking=True).view(-1, row_length), packing, sample_counts)

    def pack_tensors(self, waveforms: Sequence[Tensor]) -> WaveformBatch:
        """Like `pack_waveforms`, but differentiable."""
        row_length, device = self.row_length, self.input_device
        sample_counts = np.array([len(waveform) for waveform in waveforms])
        zeros = waveforms[0].new_zeros(row_length)
        samples = torch.cat([x for waveform in waveforms for x in (waveform, zeros[: -len(waveform) % row_length])])
        packing = Packing(-(-sample_counts // row_length), device)
        return WaveformBatch(samples.to(device).view(-1, row_length), packing, sample_counts)

    def encode(self, batch: WaveformBatch) -> tuple[Packing, Iterator[Tensor]]:
        """Return the packing of the valid frames, and an iterator over the layers as float32 [frames, width].

        `batch` is from `pack_waveforms`, and is not modified. Layers are computed lazily: iterate in `use_device`.
        """
        raise NotImplementedError


class PackedEncoder(Encoder):
    """A front end and a stack of blocks, rebuilt from a transformers model's weights."""

    def __init__(self, model: Any, extractor: Any, kernels: Kernels) -> None:
        super().__init__(self.get_shape(model.config), kernels)
        self.blocks: list[Block] = []
        self.last_norm: Layer = IDENTITY.function

    @staticmethod
    def is_supported(config: Any, extractor: Any) -> bool:
        """Whether this class computes exactly what transformers would, for these settings."""
        raise NotImplementedError

    @staticmethod
    def get_shape(config: Any) -> EncoderShape:
        raise NotImplementedError

    def embed_waveforms(self, batch: WaveformBatch) -> tuple[Tensor, Packing]:
        """Return layer 0 as [frames, width], and its packing."""
        raise NotImplementedError

    def truncate_layers(self, max_layer: int) -> None:
        """Drop the blocks above `max_layer`, which must not be the last layer."""
        self.blocks, self.last_norm = self.blocks[:max_layer], IDENTITY.function
        self.shape = replace(self.shape, layer_count=max_layer + 1)

    def encode(self, batch: WaveformBatch) -> tuple[Packing, Iterator[Tensor]]:
        x, packing = self.embed_waveforms(batch)
        return packing, self.iterate_states(x, packing)

    def iterate_states(self, x: Tensor, packing: Packing) -> Iterator[Tensor]:
        for block in self.blocks:
            yield x
            x = block(x, packing)
        yield self.last_norm(x)
