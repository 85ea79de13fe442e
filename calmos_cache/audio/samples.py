"""The mono mix, digest and checks that files and arrays share."""

from functools import reduce

import numpy as np
import xxhash

VALID_SAMPLE_RATES = range(4_000, 768_001)  # Hz
MAX_CHANNELS = 64
_MIN_MIX_RATIO = 0.25  # energy of the channels' sum over the sum of their energies; 1 if they are uncorrelated
_SILENCE_POWER = 1e-8  # -80 dBFS


class SampleChecker:
    """Accumulates the digest and the channel energies of one clip, block by block."""

    def __init__(self, rate: int) -> None:
        self.digest = xxhash.xxh3_128(rate.to_bytes(4, "little"))
        self.frame_count = 0
        self._is_finite = True
        self._channel_energy = self._sum_energy = 0.0

    def add_block(self, block: np.ndarray, is_integer: bool = False) -> np.ndarray:
        """Return the mono mix of `block`, which is [samples, channels]."""
        channel_count = block.shape[1]
        if channel_count == 1:
            mono = mix_to_mono(block)
        else:
            with np.errstate(all="ignore"):
                mono, values = mix_to_mono(block), block.ravel("K")
                self._channel_energy += float(values @ values)
                self._sum_energy += float(mono @ mono) * channel_count**2
        self._is_finite &= is_integer or bool(np.isfinite(mono).all())
        self.digest.update(mono.data)
        self.frame_count += len(mono)
        return mono

    def find_error(self) -> str | None:
        if not self.frame_count:
            return "it holds no samples"
        if not self._is_finite:
            return "it holds NaN or infinite samples"
        is_audible = self._channel_energy > _SILENCE_POWER * self.frame_count
        if is_audible and self._sum_energy < _MIN_MIX_RATIO * self._channel_energy:
            return "its channels are in antiphase and cancel in the mono mix (invert one channel, or keep only one)"
        return None


def mix_to_mono(samples: np.ndarray) -> np.ndarray:
    # Channels are added one by one, so that the digest is the same on every machine.
    first, *others = samples.T
    return reduce(np.add, others, first) / np.float32(samples.shape[1]) if others else np.ascontiguousarray(first)
