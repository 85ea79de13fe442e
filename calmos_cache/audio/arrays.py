"""A caller's array -> a checked waveform, equal to what a file of the same samples would give."""

from dataclasses import dataclass

import numpy as np

from calmos_cache.audio.resampling import resample_blocks
from calmos_cache.audio.samples import MAX_CHANNELS, VALID_SAMPLE_RATES, SampleChecker
from calmos_cache.audio.streams import UnusableAudioError
from calmos_cache.common.constants import SAMPLE_RATE

MAX_FLOAT_PEAK = 100  # full scale is 1; an array beyond this has integer sample values


@dataclass(frozen=True)
class Waveform:
    """A clip in memory."""

    digest: str
    samples: np.ndarray  # from `convert_array`


def convert_array(samples: np.ndarray, rate: int | None) -> np.ndarray:
    """Mono float32 at 16 kHz from `samples` at `rate` Hz."""
    if rate is None or rate not in VALID_SAMPLE_RATES:
        raise UnusableAudioError(f"an array needs a sample_rate within 4,000 to 768,000 Hz, not {rate}")
    checker = SampleChecker(int(rate))
    mono = checker.add_block(_scale_to_float(_move_channels_last(np.asarray(samples))))
    if error := checker.find_error():
        raise UnusableAudioError(error)
    return resample_array(mono, rate)


def resample_array(mono: np.ndarray, rate: int) -> np.ndarray:
    """[samples] at `rate` Hz -> [samples] at 16 kHz."""
    return mono if rate == SAMPLE_RATE else np.concatenate(list(resample_blocks([mono], rate)))


def _move_channels_last(samples: np.ndarray) -> np.ndarray:
    shape = list(samples.shape)
    if samples.ndim == 3 and len(samples) == 1:  # a batch of one clip
        samples = samples[0]
    if samples.ndim == 1:
        return samples[:, None]
    if samples.ndim == 2 and 0 < samples.shape[1] <= MAX_CHANNELS:
        return samples
    if samples.ndim == 2 and len(samples) in (1, 2):  # more rows are more likely a batch than channels
        return samples.T
    raise UnusableAudioError(
        f"its shape is {shape}, not [samples], [samples, channels], [1, samples] or [2, samples] "
        "(pass a batch as a list of clips)"
    )


def _scale_to_float(samples: np.ndarray) -> np.ndarray:
    """Integers are PCM, with their type's range as full scale."""
    dtype = samples.dtype
    if dtype.kind != "f" and dtype.name not in ("uint8", "int8", "int16", "int32"):
        raise UnusableAudioError(f"its dtype is {dtype}, not float, uint8, int8, int16 or int32")
    with np.errstate(over="ignore"):
        values = samples.astype(np.float32)
    peak = float(np.abs(values).max(initial=0))
    description = f"it is {dtype} with a peak of {peak:g}"
    if dtype.kind == "f":
        if MAX_FLOAT_PEAK < peak < np.inf:
            raise UnusableAudioError(f"{description}, but full scale is 1 (scale it to [-1, 1])")
        return values
    if dtype.name == "int32" and 0 < peak <= 1 << 23:
        raise UnusableAudioError(f"{description}, like 16-bit or 24-bit samples (scale it to float)")
    full_scale = np.float32(1 << (8 * dtype.itemsize - 1))
    return (values - full_scale if dtype.kind == "u" else values) / full_scale
