"""AdamW with each paper's settings, for one model or for several members side by side."""

import math

import torch
from torch import Tensor, nn

MAX_GRADIENT_NORM = 10.0
_ADAMW_SETTINGS = {"cal-mos": (0.98, 1e-6), "lodo": (0.999, 0.01)}  # beta2, weight decay


class Optimizer:
    """torch's fused kernel without the overhead of torch.optim, which takes a tenth of a head's step."""

    def __init__(self, model: nn.Module, member_count: int, paper: str) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.member_count, self.paper = member_count, paper
        # Each parameter's weights and two moments. With `step_count`, they are everything that a step modifies.
        self.states = [(p.detach(), torch.zeros_like(p), torch.zeros_like(p)) for p in self.parameters]
        self.step_count = torch.zeros((), device=self.parameters[0].device)

    def step(self, lr: float) -> None:
        """Frees the gradients, so that the next ones reuse their memory while it is in the CPU's cache."""
        gradients, states = [], []
        for parameter, state in zip(self.parameters, self.states, strict=True):
            if parameter.grad is not None:
                gradients.append(parameter.grad)
                states.append(state)
                parameter.grad = None
        if self.paper == "cal-mos":
            _clip_gradients(gradients, self.member_count)
        weights, means, squares = map(list, zip(*states, strict=True))
        beta2, weight_decay = _ADAMW_SETTINGS[self.paper]
        self.step_count += 1
        torch._fused_adamw_(
            weights, gradients, means, squares, [], [self.step_count] * len(gradients),
            lr=lr, beta1=0.9, beta2=beta2, weight_decay=weight_decay, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip


def _clip_gradients(gradients: list[Tensor], member_count: int) -> None:
    """Clip each member's norm separately."""
    if member_count > 1:
        rows = [gradient.view(member_count, -1) for gradient in gradients]
        factors = _compute_clip_factor(torch.stack([row.norm(dim=1, keepdim=True) for row in rows]).norm(dim=0))
        for row in rows:
            row.mul_(factors)
    elif gradients[0].is_cpu:
        # Dot products are several times as fast as torch's norm here, and most steps need no second pass.
        norm = math.sqrt(sum(flat.dot(flat).item() for flat in map(torch.flatten, gradients)))
        if norm > MAX_GRADIENT_NORM:
            torch._foreach_mul_(gradients, MAX_GRADIENT_NORM / (norm + 1e-6))
    else:
        torch._foreach_mul_(gradients, _compute_clip_factor(torch.stack(torch._foreach_norm(gradients)).norm()))


def _compute_clip_factor(norm: Tensor) -> Tensor:
    return (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp_max_(1)
