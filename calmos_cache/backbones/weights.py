"""Map a checkpoint's tensors into a tree of modules, without transformers. Unused tensors are never read."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from calmos_cache.backbones.configs import Config
from calmos_cache.backbones.modules import build_modules

_POSITION_WEIGHT = "encoder.pos_conv_embed.conv.weight"  # stored as a magnitude (_g) and a direction (_v)
_SUFFIXES = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
_TensorReader = Callable[[], Tensor]


def read_modules(paths: tuple[Path, ...], config: Config, block_count: int) -> nn.Module:
    """Return the front end and the first `block_count` blocks in float32, as views of the files where possible.

    It raises if a weight is missing or stored twice, or has another shape than `config` implies.
    """
    readers: dict[str, list[_TensorReader]] = {}
    for path in paths:
        for name, reader in _iterate_readers(path):
            readers.setdefault(_normalize_name(name, config), []).append(reader)
    model = build_modules(config, block_count).requires_grad_(False)
    prefix = "encoder." if config.model_type == "whisper" else ""
    weights = {name: _read_tensor(readers, prefix + name, weight.shape) for name, weight in model.named_parameters()}
    model.load_state_dict(weights, assign=True)
    return model


def _read_tensor(readers: dict[str, list[_TensorReader]], name: str, shape: tuple[int, ...]) -> Tensor:
    if name == _POSITION_WEIGHT:
        magnitude = _read_tensor(readers, f"{name}_g", (1, 1, shape[2]))
        return torch._weight_norm(_read_tensor(readers, f"{name}_v", shape), magnitude, 2)
    (reader,) = readers[name]
    tensor = reader()
    if tensor.shape != shape or not tensor.is_floating_point():
        raise ValueError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, not floating-point {tuple(shape)}")
    return tensor.float()


def _iterate_readers(path: Path) -> Iterator[tuple[str, _TensorReader]]:
    if path.suffix == ".safetensors":
        file = safe_open(path, "pt")
        names = file.keys()
        return ((name, partial(file.get_tensor, name)) for name in names)
    tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
    return ((name, tensor.detach) for name, tensor in tensors.items())


def _normalize_name(name: str, config: Config) -> str:
    """Remove the prefix that a task head adds, and use one spelling for weight normalization."""
    prefix = "model" if config.model_type == "whisper" else config.model_type.replace("-", "_")
    for suffix, replacement in _SUFFIXES.items():
        name = name.replace(suffix, replacement)
    return name.removeprefix(f"{prefix}.")
