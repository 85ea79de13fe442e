"""MFCCs by librosa's definition, as a backbone of one layer. Each 5 s segment is analysed alone, as ViViT's are."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from calmos_cache.backbones.encoder import Encoder, EncoderShape, WaveformBatch
from calmos_cache.backbones.kernels import Kernels
from calmos_cache.backbones.mel import build_slaney_filters
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.constants import MFCC_HOP, SEGMENT_FRAMES, SEGMENT_SAMPLES
from calmos_cache.common.precision import Precision

_FFT_SIZE, _BAND_COUNT, _COEFFICIENT_COUNT = 512, 128, 40
_DYNAMIC_RANGE = 80  # dB below a segment's peak, at which its bands are floored
SHAPE = EncoderShape(1, _COEFFICIENT_COUNT, MFCC_HOP, 1, SEGMENT_SAMPLES, padding_multiple=SEGMENT_SAMPLES)


class Mfcc(Encoder):
    def __init__(self, device: str) -> None:
        from scipy.fft import dct  # slow to import, and no other encoder needs it

        super().__init__(SHAPE, Kernels(device, Precision.FP32))
        filters = build_slaney_filters(_FFT_SIZE, _BAND_COUNT)
        dct_matrix = dct(np.eye(_BAND_COUNT), norm="ortho")[:, :_COEFFICIENT_COUNT]
        self.window = self.kernels.copy_weight(torch.hann_window(_FFT_SIZE))
        self.filters = self.kernels.copy_weight(torch.from_numpy(filters))
        self.dct_matrix = self.kernels.copy_weight(torch.from_numpy(dct_matrix))

    def encode(self, batch: WaveformBatch) -> tuple[Packing, Iterator[Tensor]]:
        signal, segments = batch.samples, batch.packing
        stft = torch.stft(signal, _FFT_SIZE, MFCC_HOP, window=self.window, pad_mode="constant", return_complex=True).mT
        frames = self.compute_coefficients(stft.real.square() + stft.imag.square())
        packing = Packing(count_valid_frames(batch.sample_counts), self.device)
        return packing, iter([frames[packing.get_row_indices(segments.starts * SEGMENT_FRAMES)]])

    def compute_coefficients(self, power: Tensor) -> Tensor:
        """Power spectra [segments, SEGMENT_FRAMES, bins] -> [segments * SEGMENT_FRAMES, coefficients]."""
        decibels = 10 * (power @ self.filters).clamp_min(1e-10).log10()
        floor = decibels.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE
        return torch.maximum(decibels, floor).flatten(0, 1) @ self.dct_matrix


def count_valid_frames[Counts: (np.ndarray, Tensor)](sample_counts: Counts) -> Counts:
    """Of the last segment, keep the frames that overlap the audio and one padding frame, as all are identical."""
    last_frame_counts = ((sample_counts - 1) % SEGMENT_SAMPLES // MFCC_HOP + 3).clip(max=SEGMENT_FRAMES)
    return (sample_counts - 1) // SEGMENT_SAMPLES * SEGMENT_FRAMES + last_frame_counts
