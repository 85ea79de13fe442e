"""Extraction with ONNX Runtime on a CPU: transformers' model exported, in float32 and with dynamic int8 products."""

import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.baselines import TransformersBaseline
from calmos_cache.common.precision import Precision
from calmos_cache.runtime.capabilities import has_vnni
from calmos_cache.runtime.process import configure_process


class _AllLayers(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        output = self.model(inputs, output_hidden_states=True)
        return *output.hidden_states[:-1], output.last_hidden_state


class OnnxBaseline(TransformersBaseline):
    """One clip at a time: ONNX Runtime prepacks its weights, and an int8 batch would share one scale."""

    def __init__(self, model_directory, means_only):
        super().__init__(model_directory, torch.float32, "cpu", means_only)
        self.input_name, self.session = self.extractor.model_input_names[0], None

    def export(self, path):
        inputs, _ = self.preprocess([np.zeros(16_000, np.float32)])
        dynamic_axes = None if self.family == "whisper" else {"inputs": {1: "time"}}
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            arguments = _AllLayers(self.model).eval(), (inputs[self.input_name],), str(path)  # a Path fails above 2 GiB
            torch.onnx.export(*arguments, input_names=["inputs"], dynamic_axes=dynamic_axes, dynamo=False)

    def open_session(self, path):
        import onnxruntime

        options = onnxruntime.SessionOptions()  # with all graph optimizations
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def compute_layers(self, inputs):
        return list(map(torch.from_numpy, self.session.run(None, {"inputs": inputs[self.input_name].numpy()})))


def quantize_model(source, destination):
    """Quantize the products with weights, as ours does. Without VNNI they need 7 bits in order not to saturate."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # it recommends a preprocessing step that the session's optimizer repeats
    options = {"per_channel": True, "reduce_range": not has_vnni("cpu"), "use_external_data_format": True}
    quantize_dynamic(source, destination, op_types_to_quantize=["MatMul"], **options)


def time_onnx_baseline(model_directory, clip_sets, output_directory, means_only):
    """Return seconds per second of audio, by precision and clip set."""
    configure_process()
    baseline, rates = OnnxBaseline(model_directory, means_only), {}
    with tempfile.TemporaryDirectory() as directory:
        paths = {precision: Path(directory, f"{precision}.onnx") for precision in (Precision.FP32, Precision.INT8)}
        baseline.export(paths[Precision.FP32])
        quantize_model(paths[Precision.FP32], paths[Precision.INT8])
        for precision, path in paths.items():
            baseline.open_session(path)
            baseline.time_extraction(next(iter(clip_sets.values()))[:1], 1, output_directory)
            rates[precision] = {
                name: baseline.time_extraction(clips, 1, output_directory) for name, clips in clip_sets.items()
            }
    return rates
