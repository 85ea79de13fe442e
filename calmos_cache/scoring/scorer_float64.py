"""Run the float32 encoders and heads in float64, for finite differences with a step that float32 would round away."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Float64Mode(TorchFunctionMode):
    """Like autocast, it casts each operation's arguments, so the stored weights stay in float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        function = Tensor.double if func is Tensor.float else func
        return function(*_promote_value(args), **{name: _promote_value(x) for name, x in (kwargs or {}).items()})


def _promote_value(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_promote_value, value))
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value
