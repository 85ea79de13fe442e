"""Compare a written graph with `predict`. The exporter can translate an operator wrongly, without an error."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch

from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.common.errors import CalmosError
from calmos_cache.models.head import HeadFactories
from calmos_cache.onnx_export.graph import INPUT_NAME
from calmos_cache.scoring.model import load_model

_TOLERANCE = 0.0005  # of the scale's range: 0.002 from 1 to 5
_TEST_SIGNALS = (SAMPLE_RATE + 1, 0.003), (2 * SAMPLE_RATE + 250, 0.05)  # sample count and noise level


def verify_graph(path: Path, model_directory: Path, backbones: list[str], heads: HeadFactories | None) -> None:
    """Raise CalmosError unless the graph at `path` scores the test signals as the model does in float32."""
    waveforms = [_synthesize_waveform(*parameters) for parameters in _TEST_SIGNALS]
    model = load_model(model_directory, backbones, device="cpu", precision="fp32", heads=heads)
    expected, (lowest, highest) = model.predict(waveforms, SAMPLE_RATE), model.members[0].config.scale
    del model  # frees its weights before the session loads its own

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    actual = np.concatenate([session.run(None, {INPUT_NAME: waveform[None]})[0] for waveform in waveforms])
    difference, limit = np.abs(actual - expected).max(), _TOLERANCE * (highest - lowest)
    if not difference <= limit:
        raise CalmosError(
            f"The graph's scores differ from predict's by {difference:.2g}, and the limit is {limit:g}, so it was not "
            "written. Upgrade torch, onnxscript and onnxruntime, or use load_scorer."
        )


def _synthesize_waveform(sample_count: int, noise_level: float) -> np.ndarray:
    """A modulated harmonic tone in noise."""
    time = np.arange(sample_count) / SAMPLE_RATE
    tone = (150 * time % 1 - 0.5) * (1.1 + np.sin(2 * np.pi * 3 * time))
    return (0.2 * tone + np.random.default_rng(0).normal(0, noise_level, sample_count)).astype(np.float32)
