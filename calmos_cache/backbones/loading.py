"""Load a checkpoint as the fastest equivalent encoder.

transformers takes seconds to import, so inference uses it only for checkpoints that configs.py or weights.py reject.
"""

import gc
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calmos_cache.backbones import mfcc
from calmos_cache.backbones.checkpoints import CLIP_USAGE_KEY, Checkpoint
from calmos_cache.backbones.configs import parse_settings
from calmos_cache.backbones.encoder import Encoder, EncoderShape, PackedEncoder
from calmos_cache.backbones.fallback import FallbackEncoder
from calmos_cache.backbones.kernels import Kernels
from calmos_cache.backbones.w2v_bert import W2vBert
from calmos_cache.backbones.wav2vec2 import Wav2Vec2
from calmos_cache.backbones.weights import read_modules
from calmos_cache.backbones.whisper import Whisper
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.constants import MFCC, SAMPLE_RATE
from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import log
from calmos_cache.runtime.capabilities import has_bfloat16, has_cuda_extensions, has_int8
from calmos_cache.runtime.devices import use_device

_FAMILIES: dict[str, type[PackedEncoder]] = {"wav2vec2-bert": W2vBert, "whisper": Whisper}
_FAMILIES |= dict.fromkeys(["wav2vec2", "hubert", "wavlm", "data2vec-audio"], Wav2Vec2)
# In the config.json of a truncated model: its last layer is a block's output, without a pre-norm model's final norm.
_TRUNCATED_KEY = "calmos_truncated"
_DECODER_PREFIX = "decoder."


@dataclass(frozen=True)
class Backbone:
    """A model that has a packed encoder, up to one of its layers."""

    full_model: Any  # transformers' model, with Whisper's decoder; for inference, possibly from `read_modules`
    extractor: Any
    family: type[PackedEncoder]
    shape: EncoderShape

    @property
    def model(self) -> Any:
        return _get_encoder_module(self.full_model)

    @property
    def is_truncated(self) -> bool:
        config = self.full_model.config
        return self.shape.layer_count <= config.num_hidden_layers or getattr(config, _TRUNCATED_KEY, False)

    def build_encoder(self, kernels: Kernels) -> PackedEncoder:
        """Build an encoder from the model's current weights."""
        encoder = self.family(self.model, self.extractor, kernels)
        if self.is_truncated:
            encoder.truncate_layers(self.shape.layer_count - 1)
        return encoder

    def save(self, directory: Path, clip_usage: ClipUsage) -> None:
        """Write a checkpoint that ends at the last layer of `shape`."""
        config = deepcopy(self.full_model.config)
        config.num_hidden_layers = self.shape.layer_count - 1
        config.update({_TRUNCATED_KEY: self.is_truncated, CLIP_USAGE_KEY: clip_usage.to_json()})
        unused = _DECODER_PREFIX, f"encoder.layers.{config.num_hidden_layers}."
        weights = {name: weight for name, weight in self.full_model.state_dict().items() if not name.startswith(unused)}
        with _use_transformers():
            self.full_model.save_pretrained(directory, state_dict=weights)
            self.extractor.save_pretrained(directory)
            config.save_pretrained(directory)
        for path in directory.glob("*.safetensors"):
            path.chmod((directory / "config.json").stat().st_mode)  # safetensors ignores the umask


def read_shape(checkpoint: Checkpoint, precision: Precision) -> EncoderShape:
    """Return the shape of a checkpoint's features. Weights are loaded only if it has no packed encoder."""
    if checkpoint.hub_id == MFCC:
        return mfcc.SHAPE
    with _translate_errors(checkpoint):
        packed_for = "--precision int8" if precision == Precision.INT8 else None
        config, _, family = _parse_packed_settings(checkpoint) or _read_settings(checkpoint, packed_for)
        if family:
            return family.get_shape(config)
    log.warning("%s has no packed encoder: transformers will run it one clip at a time.", checkpoint.name)
    return load_encoder(checkpoint, "cpu", Precision.FP32).shape


def load_encoder(checkpoint: Checkpoint, device: str, precision: Precision, max_layer: int | None = None) -> Encoder:
    """Load an encoder for inference. A packed encoder neither loads nor runs the blocks above `max_layer`."""
    if checkpoint.hub_id == MFCC:
        return mfcc.Mfcc(device)
    with use_device(device), _open_backbone(checkpoint, max_layer) as backbone:
        if backbone:
            return _build_fastest_encoder(backbone, device, precision)
        config, extractor, _ = _read_settings(checkpoint)
        model = _get_encoder_module(_read_model(checkpoint, config))
        with _use_transformers():
            return FallbackEncoder(model, extractor, Kernels(device, precision))


def load_packed_encoder(
    checkpoint: Checkpoint, kernels: Kernels, max_layer: int | None, packed_for: str
) -> PackedEncoder:
    """Like `load_encoder`, on `kernels`, which must copy their weights. An error names the feature `packed_for`."""
    with use_device(kernels.device), _open_backbone(checkpoint, max_layer, packed_for) as backbone:
        assert backbone
        return backbone.build_encoder(kernels)


def load_backbone(checkpoint: Checkpoint, max_layer: int | None) -> Backbone:
    """Load the trainable float32 model, up to `max_layer`."""
    with _translate_errors(checkpoint):
        backbone = _read_backbone(checkpoint, *_read_settings(checkpoint, "fine-tuning"), max_layer)
        checkpoint.require_unchanged()
        return backbone


def require_tunable(checkpoint: Checkpoint) -> None:
    """Raise CalmosError if `checkpoint` cannot be fine-tuned, without loading its weights."""
    with _translate_errors(checkpoint):
        _ = _parse_packed_settings(checkpoint) or _read_settings(checkpoint, "fine-tuning")


@contextmanager
def _open_backbone(
    checkpoint: Checkpoint, max_layer: int | None, packed_for: str | None = None
) -> Iterator[Backbone | None]:
    """Yield weights that are valid until the context exits, or None if the checkpoint has no packed encoder."""
    with _translate_errors(checkpoint), torch.no_grad(), ExitStack() as stack:
        if not (backbone := _map_backbone(checkpoint, max_layer)):
            config, extractor, family = _read_settings(checkpoint, packed_for)
            if family:
                backbone = _read_backbone(checkpoint, config, extractor, family, max_layer)
                stack.callback(backbone.full_model.to, "meta")  # it is in a reference cycle, and would retain them
        yield backbone
        checkpoint.require_unchanged()  # only now, since mapped weights are read when they are copied


def _parse_packed_settings(checkpoint: Checkpoint) -> tuple[Any, Any, Any] | None:
    """Return what `_read_settings` would, or None unless they are the usual settings of a packed family."""
    if not (settings := parse_settings(checkpoint.directory)):
        return None
    family = _FAMILIES[settings[0].model_type]
    return (*settings, family) if family.is_supported(*settings) else None


def _map_backbone(checkpoint: Checkpoint, max_layer: int | None) -> Backbone | None:
    """Return None if the checkpoint needs transformers."""
    if not (settings := _parse_packed_settings(checkpoint)):
        return None
    config, extractor, family = settings
    block_count = config.num_hidden_layers if max_layer is None else min(max_layer, config.num_hidden_layers)
    shape = replace(family.get_shape(config), layer_count=block_count + 1)
    if family is Wav2Vec2:  # it builds the last block that it is given as the model's last
        block_count = min(block_count + 1, config.num_hidden_layers)
    try:
        return Backbone(read_modules(checkpoint.weight_paths, config, block_count), extractor, family, shape)
    except Exception:  # transformers renames legacy weights, or reports what is wrong with them
        return None


def _build_fastest_encoder(backbone: Backbone, device: str, precision: Precision) -> PackedEncoder:
    if precision == Precision.BF16 and has_cuda_extensions(device) and has_bfloat16(device):
        try:
            return _build_fused_encoder(backbone, device)
        except Exception as error:  # no Triton, C compiler or libcuda, or too little shared memory for a kernel
            log.warning(
                "Using torch's slower operators, since Triton failed (%s). It needs a C compiler and libcuda.",
                _summarize_error(error),
            )
    if precision == Precision.INT8 and not has_int8(device):
        raise CalmosError(
            f"--device {device} has no int8 matrix multiplication, which --precision int8 needs. Pass --precision auto"
        )
    return backbone.build_encoder(Kernels(device, precision))


def _build_fused_encoder(backbone: Backbone, device: str) -> PackedEncoder:
    from calmos_cache.backbones.fused import FusedKernels

    encoder = backbone.build_encoder(FusedKernels(device, Precision.BF16))
    _, states = encoder.encode(encoder.pack_waveforms([np.zeros(SAMPLE_RATE, np.float32)]))
    deque(states, maxlen=0)  # Triton compiles each kernel at its first launch
    return encoder


def _read_settings(checkpoint: Checkpoint, packed_for: str | None = None) -> tuple[Any, Any, Any]:
    """Return the config, the feature extractor and the PackedEncoder class, which `packed_for` requires, or None."""
    with _use_transformers() as transformers:
        config = transformers.AutoConfig.from_pretrained(checkpoint.directory, trust_remote_code=False)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(checkpoint.directory, trust_remote_code=False)
    if (sample_rate := getattr(extractor, "sampling_rate", None)) != SAMPLE_RATE:
        raise CalmosError(
            f"it does not take 16 kHz audio (its sampling_rate is {sample_rate}). Choose a 16 kHz --backbone"
        )
    if getattr(config, "add_adapter", False):
        config.add_adapter = False  # it belongs to a task head: it follows the last block and drops frames
    if config.model_type == "whisper":
        config.decoder_layers = 0  # never run
    family = _FAMILIES.get(config.model_type)
    if family and family.is_supported(config, extractor):
        return config, extractor, family
    if packed_for:
        raise CalmosError(
            f"it has no packed encoder, which {packed_for} needs. Choose a backbone of type {', '.join(_FAMILIES)}"
        )
    return config, extractor, None


def _read_backbone(checkpoint: Checkpoint, config: Any, extractor: Any, family: Any, max_layer: int | None) -> Backbone:
    shape = family.get_shape(config)
    if max_layer is not None and max_layer < config.num_hidden_layers:
        # One block more than is run, since a model's last layer may pass through a final norm.
        config.num_hidden_layers, shape = max_layer + 1, replace(shape, layer_count=max_layer + 1)
    return Backbone(_read_model(checkpoint, config), extractor, family, shape)


def _read_model(checkpoint: Checkpoint, config: Any) -> Any:
    with _use_transformers() as transformers:
        model, report = transformers.AutoModel.from_pretrained(
            checkpoint.directory, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    # transformers initializes missing weights randomly.
    encoder_keys = [key for key in report["missing_keys"] if not key.startswith(_DECODER_PREFIX)]
    if missing_keys := sorted(key for key in encoder_keys if "masked_spec_embed" not in key):
        raise CalmosError(f"its weights lack {format_truncated_list(missing_keys, 3)}. Save or download them again")
    return model.eval()


def _get_encoder_module(model: Any) -> Any:
    return model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


@contextmanager
def _translate_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file format and architecture raises a different class
        source = checkpoint.hub_id or checkpoint.directory
        raise CalmosError(f"Cannot use {source} as a backbone: {_summarize_error(error)}.") from error


@contextmanager
def _use_transformers() -> Iterator[Any]:
    """Yield transformers without its progress bars and reports of unused task heads, and restore the random state."""
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()  # collections would take a quarter of transformers' import time, and free nothing
        import transformers

        logging = transformers.utils.logging
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        stack.enter_context(torch.random.fork_rng(devices=[]))
        yield transformers
