"""Mel filter banks as float64 [FFT bins, bands], equal to transformers' bit for bit: cached features depend on them."""

import numpy as np

from calmos_cache.common.constants import SAMPLE_RATE

_NYQUIST = SAMPLE_RATE // 2
_KALDI_MIN_FREQUENCY = 20  # Hz
_KNEE_FREQUENCY, _KNEE_MEL = 1000, 15  # Slaney's scale is linear below this point, and logarithmic above


def build_slaney_filters(fft_size: int, band_count: int) -> np.ndarray:
    """librosa's filters, which have equal areas."""
    max_mel = _KNEE_MEL + np.log(_NYQUIST / _KNEE_FREQUENCY) * (27 / np.log(6.4))
    mels = np.linspace(0, max_mel, band_count + 2)
    edges = np.where(mels < _KNEE_MEL, 200 * mels / 3, _KNEE_FREQUENCY * np.exp(np.log(6.4) / 27 * (mels - _KNEE_MEL)))
    return _build_triangles(np.linspace(0, _NYQUIST, fft_size // 2 + 1), edges) * (2 / (edges[2:] - edges[:-2]))


def build_kaldi_filters(fft_size: int, band_count: int) -> np.ndarray:
    """Kaldi's filters, which are triangular on the mel scale and have equal heights."""
    mels = _convert_to_kaldi_mels(np.linspace(0, _NYQUIST, fft_size // 2 + 1))
    edges = np.linspace(_convert_to_kaldi_mels(_KALDI_MIN_FREQUENCY), _convert_to_kaldi_mels(_NYQUIST), band_count + 2)
    return _build_triangles(mels, edges)


def _convert_to_kaldi_mels(frequencies: np.ndarray | float) -> np.ndarray:
    return np.asarray(1127 * np.log(1 + frequencies / 700))


def _build_triangles(bins: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Band i rises from edges[i] to 1 at edges[i + 1], and falls to 0 at edges[i + 2]."""
    widths = np.diff(edges)
    rising, falling = (bins[:, None] - edges[:-2]) / widths[:-1], (edges[2:] - bins[:, None]) / widths[1:]
    return np.minimum(rising, falling).clip(min=0)
