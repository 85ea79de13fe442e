"""A user's plain torch module as a `Head`: creating it, checking its behavior, and restoring a saved one."""

import operator
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calmos_cache.common.errors import CalmosError, require_choice
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import log
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.fingerprint import Fingerprinter
from calmos_cache.models.head import Head, HeadFactories, HeadFactory, InputSpec
from calmos_cache.runtime.torch_modes import disable_autocast, enable_training
from calmos_cache.training.custom import fork_global_generators

REFERENCE_CLIP_COUNT = 16
_MAX_REFERENCE_FRAMES = 500
_TOLERANCE = 1e-4  # of the largest output, or of 1
_INTERFACE = (
    "factory(layer_count, width) must return an nn.Module that maps means [batch, layers, width] to scores [batch]; "
    'with input_tier = "frames", it takes frames [batch, layers, frames, width] and lengths [batch].'
)


@dataclass(frozen=True)
class ReferenceInput:
    """Describes a fixed synthetic input that resembles the training features. The field names are stored keys."""

    center: Tensor  # [layers, 1, width]
    deviation: Tensor
    lengths: Tensor  # in frames, of each batch's clips; empty for means

    @classmethod
    def from_features(cls, features: Tensor, lengths: Iterable[int] = ()) -> "ReferenceInput":
        """`features` is [layers, clips or frames, width]."""
        deviation, center = torch.std_mean(features.float().cpu(), 1, correction=0, keepdim=True)
        capped = sorted({min(int(length), _MAX_REFERENCE_FRAMES) for length in lengths})
        return cls(center, deviation, torch.tensor(capped, dtype=torch.int64))

    def iterate_batches(self) -> Iterator[tuple[Tensor, ...]]:
        """Yield the arguments of the user's module."""
        generator = np.random.RandomState(0)  # unlike a Generator's, its stream is the same in every numpy version
        layer_count, _, width = self.center.shape

        def draw_noise(*shape: int) -> Tensor:
            return torch.from_numpy(generator.standard_normal((*shape, width)).astype(np.float32))

        if not len(self.lengths):
            yield ((self.center + self.deviation * draw_noise(REFERENCE_CLIP_COUNT, layer_count, 1))[:, :, 0],)
        for length in self.lengths.tolist():
            noise = (draw_noise(2, layer_count, 1) + draw_noise(2, 1, length)) / 2**0.5
            yield self.center + self.deviation * noise, torch.full([2], length)


class CustomHead(Head):
    def __init__(self, name: str, factory: HeadFactory, layer_count: int, width: int) -> None:
        """Call it within `fork_global_generators`."""
        super().__init__()
        self.name = name
        with _translate_user_errors(name), enable_training():
            module = factory(layer_count, width)
            if not isinstance(module, nn.Module):
                raise CalmosError(f"The factory of the head {name} returned {type(module).__name__}. {_INTERFACE}")
            # A parameter can share its memory with a global tensor, which training must not change.
            self.module = module._apply(lambda x: x if nn.parameter.is_lazy(x) else x.to("cpu", copy=True))
        tier = getattr(module, "input_tier", "means")
        require_choice(f"input_tier of the head {name}", tier, ("means", "frames"))
        self.layers = _parse_layers(name, getattr(module, "input_layers", None), layer_count)
        self.input_spec = InputSpec("all", layers=self.layers) if tier == "frames" else InputSpec()
        if not callable(getattr(module, "loss", None) or _compute_mse):
            raise CalmosError(f"loss of the head {name} is {module.loss!r}. Define it as loss(predictions, targets).")
        self.eval()

    def forward(self, inputs: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """Padded frames with their lengths, or means [layers, clips, width] of all layers or of `layers` only."""
        if isinstance(inputs, Tensor):
            means = inputs if len(inputs) == len(self.layers) else inputs[list(self.layers)]
            # A copy, since the module may modify it.
            return self._call_module(means.transpose(0, 1).clone(memory_format=torch.contiguous_format))[None]
        return self._call_module(*inputs)[None]

    def score_clip(self, windows: Iterable[Tensor]) -> Tensor:
        frames = torch.cat(list(windows), 1).contiguous()
        return self._call_module(frames[None], torch.tensor([frames.shape[1]], device=frames.device))[0]

    def compute_loss(self, inputs: Any, targets: Tensor) -> Tensor:
        loss = (getattr(self.module, "loss", None) or _compute_mse)(self(inputs)[0], targets[0])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise CalmosError(
                f"The loss of the head {self.name} returned {_describe_value(loss)}. Return a scalar tensor."
            )
        return loss

    @torch.no_grad()
    @disable_autocast()
    def compute_reference_outputs(self, reference: ReferenceInput) -> Tensor:
        """Call it on the CPU, in eval mode. Raises CalmosError unless a score depends on its own clip alone."""
        outputs = []
        for batch in reference.iterate_batches():
            with _translate_user_errors(self.name):
                alone = self._call_module(*(x[-1:].clone() for x in batch))
                outputs.append(self._call_module(*batch))
            if not _are_close(alone, outputs[-1][-1:]):
                raise CalmosError(
                    f"In eval mode, the head {self.name} gives a clip different scores alone and in a batch, so its "
                    "results would not be reproducible. Pass training=self.training to functional dropout and "
                    "batch_first=True to attention and recurrent layers, and compute no statistic over the batch."
                )
        return torch.cat(outputs).float()

    def record_reference(self, reference: ReferenceInput) -> None:
        """Add the buffers by which `load_custom_head` recognizes this head's code."""
        tensors = vars(reference) | {"outputs": self.compute_reference_outputs(reference)}
        for name, tensor in (tensors | {"layers": torch.tensor(self.layers)}).items():
            self.register_buffer(f"reference_{name}", tensor)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return copies, since safetensors rejects the shared memory of tied weights."""
        return {name: tensor.clone() for name, tensor in super().state_dict(*args, **kwargs).items()}

    def _call_module(self, *inputs: Tensor) -> Tensor:
        if self.precision == Precision.BF16:
            with torch.autocast(inputs[0].device.type, torch.bfloat16):
                outputs = self.module(*inputs)
        else:
            outputs = self.module(*inputs)
        clip_count = inputs[0].shape[0]
        shapes = [(clip_count,), ()] if clip_count == 1 else [(clip_count,)]  # `squeeze()` also drops a batch of one
        if not isinstance(outputs, Tensor) or outputs.shape not in shapes:
            raise CalmosError(
                f"The head {self.name} returned {_describe_value(outputs)} for an input of the shape "
                f"{list(inputs[0].shape)}. Return the shape [batch]; squeeze(-1) removes a last axis of size 1."
            )
        return outputs.reshape(clip_count).to(inputs[0].dtype)


def create_fingerprinted_head(
    name: str, factory: HeadFactory, layer_count: int, width: int, fingerprinter: Fingerprinter
) -> tuple[CustomHead, str]:
    """The fingerprint also covers the module itself, which may depend on a file or an environment variable."""
    with fork_global_generators(0):  # also for the digest: `from random import gauss` reaches a generator's state
        head = CustomHead(name, factory, layer_count, width)
        # After the call, since the first one may fill a cache that later ones find filled.
        return head, fingerprinter.compute_digest((factory, head.module))


def load_custom_head(
    directory: Path, config: ModelConfig, tensors: dict[str, Tensor], heads: HeadFactories | None
) -> CustomHead:
    """Raise CalmosError unless the factory in `heads` reproduces the outputs that were stored after training."""
    name, (backbone,) = config.method, config.backbones
    if name not in (heads or {}):
        raise CalmosError(
            f"{directory} has the custom head {name}, and a model directory contains no code. To score with it, pass "
            f"its factory: --head {name}=MODULE:FACTORY, or heads={{{name!r}: factory}}. --from accepts no such model."
        )
    assert heads
    shape = backbone.layer_count if config.max_layer is None else config.max_layer + 1, backbone.width
    _, fingerprint = create_fingerprinted_head(name, heads[name], *shape, Fingerprinter())
    reference = ReferenceInput(*(tensors[f"reference_{field.name}"] for field in fields(ReferenceInput)))
    mismatch = f"The factory of the head {name} is not the one that {directory} was trained with"
    remedy = "Pass the original factory, or train again."
    with fork_global_generators(config.seed or 0):  # as in training, for random tensors that are not buffers
        head = CustomHead(name, heads[name], *shape)
        stored_input = tuple(tensors["reference_layers"].tolist()), bool(len(reference.lengths))
        if stored_input != (head.layers, head.input_spec.frames != "none"):
            raise CalmosError(f"{mismatch}: its input_tier or input_layers differs. {remedy}")
        try:
            head.load_state_dict({key: tensor for key, tensor in tensors.items() if key.startswith("module.")})
        except RuntimeError as error:
            raise CalmosError(f"{mismatch}. {' '.join(str(error).split())} {remedy}") from error
        if not _are_close(head.compute_reference_outputs(reference), tensors["reference_outputs"]):
            raise CalmosError(
                f"{mismatch}, or it has state outside its state_dict: its scores for a fixed input differ. {remedy}"
            )
    if fingerprint != config.head:
        log.warning(
            "The code of the head %s may have changed since training. Its scores for a fixed input have not.", name
        )
    return head


def _parse_layers(name: str, requested: Any, layer_count: int) -> tuple[int, ...]:
    if requested is None:
        return tuple(range(layer_count))
    try:
        layers = [range(layer_count)[operator.index(layer)] for layer in requested]
    except (TypeError, IndexError):
        layers = []
    if not layers or layers != sorted(set(layers)):
        raise CalmosError(
            f"input_layers of the head {name} cannot be {requested!r}. Set it to a list of ascending layers from 0 to "
            f"{layer_count - 1}; -1 is the last."
        )
    return tuple(layers)


def _compute_mse(predictions: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.mse_loss(predictions, targets)


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = _TOLERANCE * max(1.0, expected.nan_to_num(0, 0, 0).abs().max().item())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def _describe_value(value: object) -> str:
    return f"the shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


@contextmanager
def _translate_user_errors(name: str) -> Iterator[None]:
    """The command line prints no traceback of a CalmosError, so the message has the user's innermost line."""
    try:
        yield
    except CalmosError:
        raise
    except Exception as error:
        library_directories = str(Path(torch.__file__).parent), str(Path(__file__).parent)
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if not frame.filename.startswith(library_directories)]
        location = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise CalmosError(f"The head {name} raised {type(error).__name__}{location} ({error}). {_INTERFACE}") from error
