"""Trace a model into an ONNX graph, with checks of its input and a description of the model."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch import Tensor, nn

from calmos_cache import __version__
from calmos_cache.audio.arrays import MAX_FLOAT_PEAK
from calmos_cache.backbones.checkpoints import Checkpoint
from calmos_cache.backbones.encoder import Encoder
from calmos_cache.backbones.loading import load_packed_encoder
from calmos_cache.backbones.mfcc import Mfcc
from calmos_cache.common.constants import MFCC, SAMPLE_RATE, WINDOW_SAMPLES
from calmos_cache.models.card import render_model_card
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.head import Head
from calmos_cache.models.serialization import CARD_FILE
from calmos_cache.onnx_export.kernels import ExportKernels
from calmos_cache.onnx_export.means import compute_means
from calmos_cache.scoring.scorer_head import ScoreHead

INPUT_NAME, OUTPUT_NAME = "waveform", "score"
MAX_EMBEDDED_BYTES = 2_100_000_000  # of weights; a protobuf message holds 2 GiB
_OPSET_VERSION = 20  # the first with Gelu
_EXAMPLE_SAMPLES = 7 * SAMPLE_RATE + 1  # no axis of a traced tensor has length 1 by chance, which would freeze it


class _WaveformScore(nn.Module):
    def __init__(self, head: Head, config: ModelConfig, checkpoints: Sequence[Checkpoint]) -> None:
        super().__init__()
        self.head = ScoreHead(head, config)
        self.encoders = [
            _load_encoder(checkpoint, config.get_layer_count(backbone) - 1)
            for backbone, checkpoint in zip(config.backbones, checkpoints, strict=True)
        ]

    def forward(self, waveform: Tensor) -> Tensor:
        return self.head(*(compute_means(encoder, waveform) for encoder in self.encoders))


def save_graph(
    path: Path, model_directory: Path, head: Head, config: ModelConfig, checkpoints: Sequence[Checkpoint]
) -> list[Path]:
    """Write the graph to `path`. Return `path`, and then the data file's if the weights need one."""
    onnx_model = _trace_module(_WaveformScore(head, config, checkpoints))
    _insert_input_checks(onnx_model.graph, config.min_sample_count)
    NameFixPass()(onnx_model)
    ClearMetadataAndDocStringPass()(onnx_model)  # stack traces, which have local paths

    card_path = model_directory / CARD_FILE  # a download from the Hub omits it
    onnx_model.producer_name, onnx_model.producer_version = "calmos-cache", __version__
    onnx_model.metadata_props.update(
        model=config.name,
        method=config.method,
        backbones=",".join(backbone.hub_id or backbone.name for backbone in config.backbones),
        scale_low=f"{config.scale[0]:g}",
        scale_high=f"{config.scale[1]:g}",
        sample_rate=str(SAMPLE_RATE),
        min_samples=str(config.min_sample_count),
        max_samples=str(WINDOW_SAMPLES),
        model_card=card_path.read_text("utf-8", "replace") if card_path.is_file() else render_model_card(config),
    )
    if config.target:
        onnx_model.metadata_props["target"] = config.target
    byte_count = sum(value.const_value.nbytes for value in onnx_model.graph.initializers.values() if value.const_value)
    data_name = f"{path.name}.data" if byte_count > MAX_EMBEDDED_BYTES else None
    ir.save(onnx_model, path, "protobuf", external_data=data_name)
    return [path, path.with_name(data_name)] if data_name else [path]


def _load_encoder(checkpoint: Checkpoint, max_layer: int) -> Encoder:
    if checkpoint.hub_id == MFCC:
        return Mfcc("cpu")
    return load_packed_encoder(checkpoint, ExportKernels(), max_layer, "export")


def _trace_module(module: nn.Module) -> ir.Model:
    with torch.no_grad(), _silence_exporter():
        program = torch.onnx.export(
            module.eval(),
            (torch.zeros(1, _EXAMPLE_SAMPLES),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            opset_version=_OPSET_VERSION,
            dynamic_shapes=({1: "samples"},),
            verbose=False,
        )
    assert program is not None
    return program.model


def _insert_input_checks(graph: ir.Graph, min_sample_count: int) -> None:
    """ONNX has no assertion. An index out of range fails, and the error quotes the node's name: here, the reason.

    Every other node depends on the checks, so none runs on an invalid waveform.
    """
    (waveform,), tape = graph.inputs, ir.tape.Tape()
    uses = list(waveform.uses())

    def add_constant(value: np.generic | np.ndarray) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.asarray(value))})

    def add_check(x: ir.Value, error_count: ir.Value, reason: str) -> ir.Value:
        return tape.op("Mul", [x, tape.op("Gather", [add_constant(np.ones(1, np.float32)), error_count], name=reason)])

    size = tape.op("Size", [waveform])
    valid_size = tape.op("Clip", [size, *map(add_constant, np.array([min_sample_count, WINDOW_SAMPLES], np.int64))])
    reason = f"{INPUT_NAME} must have {min_sample_count} to {WINDOW_SAMPLES} samples at 16 kHz; split longer audio"
    checked = add_check(waveform, tape.op("Abs", [tape.op("Sub", [size, valid_size])]), reason)

    is_valid = tape.op("LessOrEqual", [tape.op("Abs", [checked]), add_constant(np.float32(MAX_FLOAT_PEAK))])
    errors = tape.op("Cast", [tape.op("Not", [is_valid])], {"to": ir.DataType.INT64})
    reason = f"{INPUT_NAME} has samples that are NaN or beyond {MAX_FLOAT_PEAK} in magnitude; scale it to [-1, 1]"
    checked = add_check(checked, tape.op("ReduceSum", [errors], {"keepdims": 0}), reason)

    graph.insert_before(graph[0], tape.nodes)
    for node, index in uses:
        node.replace_input_with(index, checked)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide its warnings about its own internals and about optional libraries, such as torchvision."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        logger = logging.getLogger("torch.onnx")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield
