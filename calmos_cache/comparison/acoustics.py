"""Properties of an audio file that a score may not reflect: loudness, duration, truncation and energy above 8 kHz."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import fft, signal

from calmos_cache.audio.decoders import open_audio
from calmos_cache.audio.samples import mix_to_mono
from calmos_cache.audio.streams import Decoder
from calmos_cache.common.constants import SAMPLE_RATE

LEVEL_FLOOR = -70.0  # LUFS, the absolute gate of ITU-R BS.1770; also dB, for the high band
_STEPS_PER_SECOND, _STEPS_PER_BLOCK = 10, 4  # BS.1770 gates blocks of 400 ms, which begin every 100 ms
_FRAMES_PER_SECOND = 100
# Thresholds on a frame's power, in dB relative to the clip's speech level.
_AUDIBLE_THRESHOLD, _SPEECH_THRESHOLD, _TRUNCATION_THRESHOLD = -60, -30, -20
_END_FRAME_COUNT = 3
_MIN_NOISE_CLEARANCE = 10  # dB by which a truncated end exceeds the noise floor


class Measurements(NamedTuple):
    loudness: float  # LUFS
    duration: float  # seconds
    sample_rate: int  # Hz
    high_band: float  # energy above 8 kHz, in dB relative to the total
    audible_duration: float  # seconds, without leading and trailing silence
    speech_duration: float  # seconds, without leading and trailing background noise either
    truncated: bool  # whether the audible segment ends at speech level
    gap_duration: float  # seconds, of the longest silence inside the audible segment


def measure_audio(path: Path) -> Measurements:
    """Measure the mono mix of a file, at its native sample rate."""
    with open_audio(path) as decoder:
        rate = decoder.rate
        step_length, frame_length = rate // _STEPS_PER_SECOND, rate // _FRAMES_PER_SECOND
        weighting, filter_state = _design_k_weighting(rate), np.zeros((2, 2))
        step_powers, frame_powers, spectrum, sample_count = [], [], np.zeros(step_length // 2 + 1), 0
        is_high_band = np.fft.rfftfreq(step_length, 1 / rate) > SAMPLE_RATE / 2 + 1e-6
        for block in _iterate_aligned_blocks(decoder, step_length):
            weighted, filter_state = signal.sosfilt(weighting, block, zi=filter_state)
            steps = _split_frames(weighted, step_length)
            step_powers.append(np.einsum("ij,ij->i", steps, steps) / step_length)
            frame_powers.append(_split_frames(block, frame_length).var(1, dtype=np.float64))  # ignores a DC offset
            if is_high_band.any():
                steps = _split_frames(np.pad(block, (0, -len(block) % step_length)), step_length)
                spectrum += np.square(abs(fft.rfft(steps * _create_window(step_length))), dtype=np.float64).sum(0)
            sample_count += len(block)
    levels = _compute_relative_levels(np.concatenate(frame_powers))
    audible_levels = _trim_frames(levels, _AUDIBLE_THRESHOLD)
    return Measurements(
        loudness=_compute_gated_loudness(np.concatenate(step_powers)),
        duration=sample_count / rate,
        sample_rate=rate,
        high_band=_convert_to_decibels(spectrum[is_high_band].sum() / (spectrum.sum() or 1)),
        audible_duration=len(audible_levels) * frame_length / rate,
        speech_duration=len(_trim_frames(levels, _SPEECH_THRESHOLD)) * frame_length / rate,
        truncated=_is_truncated(audible_levels),
        gap_duration=_count_longest_gap_frames(audible_levels) * frame_length / rate,
    )


def _iterate_aligned_blocks(decoder: Decoder, step_length: int) -> Iterator[np.ndarray]:
    """Yield mono blocks whose lengths are multiples of `step_length`, and then the remainder."""
    remainder = np.empty(0, np.float32)
    for block in decoder.blocks:
        samples = np.concatenate([remainder, mix_to_mono(block)])
        aligned, remainder = np.split(samples, [len(samples) // step_length * step_length])
        if len(aligned):
            yield aligned
    if len(remainder):
        yield remainder


def _split_frames(samples: np.ndarray, length: int) -> np.ndarray:
    """Return [frames, length], without the remainder."""
    return samples[: len(samples) // length * length].reshape(-1, length)


def _compute_relative_levels(powers: np.ndarray) -> np.ndarray:
    """Return dB relative to the speech level: the power-weighted mean power, which pauses do not affect."""
    if not powers.any():
        return np.empty(0)
    return 10 * np.log10(np.maximum(powers / np.average(powers, weights=powers), 1e-12))


def _trim_frames(levels: np.ndarray, threshold: float) -> np.ndarray:
    indices = np.flatnonzero(levels > threshold)
    return levels[indices[0] : indices[-1] + 1] if len(indices) else levels[:0]


def _count_longest_gap_frames(levels: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(levels > _AUDIBLE_THRESHOLD)).max(initial=1)) - 1


def _is_truncated(levels: np.ndarray) -> bool:
    if not len(levels):
        return False
    noise_floor = np.percentile(levels, 5)
    end_level = np.median(levels[-_END_FRAME_COUNT:])
    return bool(end_level > max(_TRUNCATION_THRESHOLD, noise_floor + _MIN_NOISE_CLEARANCE))


@cache
def _create_window(length: int) -> np.ndarray:
    return signal.get_window("hann", length).astype(np.float32)


@cache
def _design_k_weighting(rate: int) -> np.ndarray:
    """Return BS.1770's shelf and high-pass, from analog prototypes that give its published coefficients at 48 kHz."""

    def design_section(numerator: list[float], frequency: float, quality: float) -> np.ndarray:
        return np.concatenate(signal.bilinear(numerator, [1, 1 / quality, 1], 0.5 / np.tan(np.pi * frequency / rate)))

    gain, quality = 10 ** (3.99984 / 20), 0.707175
    shelf = design_section([gain, gain**0.499667 / quality, 1], 1681.974, quality)
    return np.stack([shelf, design_section([1.004995, 0, 0], 38.13547, 0.500327)])


def _compute_gated_loudness(step_powers: np.ndarray) -> float:
    """A clip shorter than a block counts as one block."""
    if not (width := min(len(step_powers), _STEPS_PER_BLOCK)):
        return LEVEL_FLOOR
    block_powers = np.convolve(step_powers, np.full(width, 10**-0.0691 / width), "valid")
    audible = block_powers[block_powers > 10 ** (LEVEL_FLOOR / 10)]
    return _convert_to_decibels(audible[audible > audible.mean() / 10].mean()) if len(audible) else LEVEL_FLOOR


def _convert_to_decibels(power: float) -> float:
    return float(10 * np.log10(power)) if power > 10 ** (LEVEL_FLOOR / 10) else LEVEL_FLOOR
