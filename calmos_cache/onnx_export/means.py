"""One clip's layer means, traceable with a symbolic length. Only the framing differs from the packed encoders'."""

from collections.abc import Iterable
from functools import singledispatch

import torch
from torch import Tensor
from torch.nn import functional

from calmos_cache.backbones import mfcc
from calmos_cache.backbones.encoder import Encoder
from calmos_cache.backbones.w2v_bert import MEL_HOP, MEL_WINDOW, STACK_SIZE, W2vBert
from calmos_cache.backbones.wav2vec2 import Wav2Vec2
from calmos_cache.backbones.whisper import Whisper
from calmos_cache.common.constants import MFCC_HOP, SEGMENT_SAMPLES, WINDOW_SAMPLES
from calmos_cache.onnx_export.kernels import SingleClip


@singledispatch
def compute_means(encoder: Encoder, waveform: Tensor) -> Tensor:
    """[1, samples] -> [layers, 1, width]."""
    raise NotImplementedError(type(encoder).__name__)


@compute_means.register
def _compute_w2v_bert_means(encoder: W2vBert, waveform: Tensor) -> Tensor:
    frames = waveform[0].unfold(0, MEL_WINDOW, MEL_HOP)
    mels = encoder.compute_mel_features(frames, SingleClip(frames.shape[0]))
    stacked = mels.unfold(0, STACK_SIZE, STACK_SIZE).mT.flatten(1)
    packing = SingleClip(stacked.shape[0])
    return _average_states(encoder.iterate_states(encoder.project_features(stacked, packing), packing))


@compute_means.register
def _compute_wav2vec2_means(encoder: Wav2Vec2, waveform: Tensor) -> Tensor:
    rows, clip = _pad_to_rows(waveform[0], encoder.shape.hop_length), SingleClip(waveform.shape[1])
    signal, affines = encoder.front_end.normalize_signal(rows, SingleClip(rows.shape[0]), clip.device_lengths)
    features = encoder.front_end.convolve_chunk(signal[: clip.row_count, None], affines)
    packing = SingleClip(features.shape[0])
    return _average_states(encoder.iterate_states(encoder.embed_features(features, packing), packing))


@compute_means.register
def _compute_whisper_means(encoder: Whisper, waveform: Tensor) -> Tensor:
    hop, sample_count = encoder.shape.hop_length, waveform.shape[1]
    padded = functional.pad(waveform, (0, WINDOW_SAMPLES - sample_count))
    x = encoder.embed_spectra(_compute_power_spectra(padded, encoder.window, hop // 2, "reflect"))
    valid_rows = torch.arange((sample_count + hop - 1) // hop)
    states = encoder.iterate_states(x, SingleClip(x.shape[0]))
    return _average_states(state.index_select(0, valid_rows) for state in states)


@compute_means.register
def _compute_mfcc_means(encoder: mfcc.Mfcc, waveform: Tensor) -> Tensor:
    segments = _pad_to_rows(waveform[0], SEGMENT_SAMPLES)
    frames = encoder.compute_coefficients(_compute_power_spectra(segments, encoder.window, MFCC_HOP, "constant"))
    frame_count = mfcc.count_valid_frames(SingleClip(waveform.shape[1]).device_lengths)
    is_valid = torch.arange(frames.shape[0]) < frame_count
    return ((frames * is_valid[:, None]).sum(0) / frame_count)[None, None]


def _average_states(states: Iterable[Tensor]) -> Tensor:
    return torch.stack([state.mean(0, keepdim=True) for state in states])


def _pad_to_rows(signal: Tensor, row_length: int) -> Tensor:
    """[samples] -> [rows, row_length]. The exporter's integer division is wrong for negative numbers."""
    row_count = (signal.shape[0] + row_length - 1) // row_length
    return functional.pad(signal, (0, row_count * row_length - signal.shape[0])).view(row_count, row_length)


def _compute_power_spectra(signals: Tensor, window: Tensor, hop: int, pad_mode: str) -> Tensor:
    """torch.stft's squared magnitudes as [signals, frames, bins]. Unlike STFT, every ONNX runtime has Conv."""
    size = len(window)
    angles = torch.outer(torch.arange(size // 2 + 1), torch.arange(size)).remainder(size) * (2 * torch.pi / size)
    filters = torch.cat([angles.cos(), angles.sin()]) * window
    padded = functional.pad(signals[:, None], (size // 2, size // 2), pad_mode)
    real, imaginary = functional.conv1d(padded, filters[:, None], stride=hop).square().chunk(2, 1)
    return (real + imaginary).mT
