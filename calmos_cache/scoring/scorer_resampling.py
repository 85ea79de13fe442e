"""Resampling to 16 kHz with `predict`'s values and a gradient."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft, rfft

from calmos_cache.audio.arrays import resample_array
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.scoring.scorer_head import replace_values

_MAX_TAP_OFFSET = 2048  # samples at 16 kHz; soxr's filter is longest for 4 kHz audio, at under 512


def resample_waveform(waveform: Tensor, sample_rate: int) -> Tensor:
    """[samples] at `sample_rate` Hz -> [samples] at 16 kHz.

    The values are soxr's own, bit for bit, because a log mel front end reacts even to the rounding noise in an empty
    band. The gradient is that of the same filter in torch.
    """
    if sample_rate == SAMPLE_RATE:
        return waveform
    resampled = torch.from_numpy(resample_array(waveform.float().numpy(force=True), sample_rate)).to(waveform)
    if not waveform.requires_grad:
        return resampled
    return replace_values(_apply_filter(waveform, sample_rate)[: len(resampled)], resampled)


def _apply_filter(waveform: Tensor, sample_rate: int) -> Tensor:
    """Filter and resample by FFT, with enough padding that the filter does not wrap around."""
    # In a whole number of seconds, both rates have the same frequency bins.
    seconds = int(len(waveform) / sample_rate + _MAX_TAP_OFFSET / SAMPLE_RATE) + 1
    input_size, output_size = seconds * sample_rate, seconds * SAMPLE_RATE
    bin_count = min(input_size, output_size) // 2 + 1
    # The filter has zero phase, so its response is real.
    taps = torch.from_numpy(_measure_impulse_response(sample_rate)).to(waveform.device)
    response = 2 * rfft(taps, output_size).real - taps[0]
    return irfft(rfft(waveform, input_size)[:bin_count] * response[:bin_count], output_size)


@lru_cache(32)
def _measure_impulse_response(sample_rate: int) -> np.ndarray:
    """Return soxr's output from the time of a unit impulse onwards."""
    impulse = np.zeros(2 * sample_rate, np.float32)
    impulse[sample_rate] = 1
    return resample_array(impulse, sample_rate)[SAMPLE_RATE : SAMPLE_RATE + _MAX_TAP_OFFSET].copy()
