"""Any other audio encoder, run by transformers one clip at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calmos_cache.backbones.encoder import Encoder, EncoderShape, WaveformBatch
from calmos_cache.backbones.kernels import Kernels
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.constants import SAMPLE_RATE, WINDOW_SAMPLES
from calmos_cache.common.errors import CalmosError

_MIN_SAMPLE_COUNT = SAMPLE_RATE // 10  # the model's minimum is unknown, and 0.1 s exceeds the usual ones


class FallbackEncoder(Encoder):
    def __init__(self, model: Any, extractor: Any, kernels: Kernels) -> None:
        self.model, self.extractor = model.to(kernels.device), extractor
        self.kernels, self.device = kernels, kernels.device
        self.row_length, self.input_device = 1, torch.device("cpu")  # the feature extractor takes arrays
        noise = np.random.default_rng(0).normal(0, 0.1, WINDOW_SAMPLES).astype(np.float32)
        if self._compute_inputs(noise).shape == self._compute_inputs(noise[:-SAMPLE_RATE]).shape:
            raise CalmosError(
                "its feature extractor truncates or pads audio to a fixed length. Choose another --backbone"
            )
        layer_count, frame_count, width = self._compute_states(noise[:SAMPLE_RATE]).shape
        self.shape = EncoderShape(layer_count, width, SAMPLE_RATE // frame_count, _MIN_SAMPLE_COUNT)

    def encode(self, batch: WaveformBatch) -> tuple[Packing, Iterator[Tensor]]:
        states = [self._compute_states(batch.samples[span, 0].numpy()) for span in batch.packing.spans]
        return Packing([state.shape[1] for state in states], self.device), iter(torch.cat(states, 1))

    def _compute_inputs(self, waveform: np.ndarray) -> Tensor:
        inputs = self.extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        values, mask = inputs[self.extractor.model_input_names[0]], inputs.get("attention_mask")
        if mask is not None and mask.shape == values.shape[:2]:  # some extractors pad even a batch of one
            values = values[:, : int(mask.sum())]
        return values.to(self.device)

    def _compute_states(self, waveform: np.ndarray) -> Tensor:
        """Return [layers, frames, width]."""
        inputs = {self.extractor.model_input_names[0]: self._compute_inputs(waveform)}
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.kernels.dtype == torch.bfloat16)
        with autocast, torch.random.fork_rng(devices=[]):  # LayerDrop draws random numbers in evaluation mode too
            output = self.model(**inputs, output_hidden_states=True)
        *states, last = output.hidden_states
        # If the frame rate changes after the last block, that block's output is the last layer.
        states.append(output.last_hidden_state if output.last_hidden_state.shape == last.shape else last)
        if any(state.shape != last.shape or state.ndim != 3 for state in states):
            raise CalmosError("its layers are not sequences of equal length and width. Choose another --backbone")
        return torch.cat([state.float() for state in states])
