"""CAL-MOS's models as the paper defines them: on padded frames, from torch.nn layers."""

import torch
from torch import nn


class ReferenceModel(nn.Module):
    def __init__(self, method, layer_count, width, layer=-1):
        super().__init__()
        self.method, self.layer = method, layer
        self.hidden, self.output = nn.Linear(width, width), nn.Linear(width, 1)
        if method == "ws":
            self.logits = nn.Parameter(torch.zeros(layer_count))
        if method == "am":
            self.adapters = nn.ModuleList(
                nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width))
                for _ in range(layer_count)
            )

    def forward(self, clips, dropout=1):
        """Each clip is [layers, frames, width]."""
        frames = [torch.tensor(clip).float().transpose(0, 1) for clip in clips]
        states = nn.utils.rnn.pad_sequence(frames, batch_first=True, padding_value=7).permute(2, 0, 1, 3)
        mask = torch.arange(states.shape[2]) < torch.tensor([len(clip) for clip in frames])[:, None]
        if self.method == "am":
            sequence = torch.cat([adapter(x) for adapter, x in zip(self.adapters, states, strict=True)], 1)
            mask = mask.repeat(1, len(states))
        elif self.method == "ws":
            sequence = (self.logits.softmax(0)[:, None, None, None] * states).sum(0)
        else:
            sequence = states[self.layer]
        pooled = (sequence * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.output(self.hidden(pooled).relu() * dropout)[:, 0]

    def pair_parameters(self, model):
        """Return each parameter of `model` with its counterpart here."""
        head = getattr(model, "head", model)
        head_parameters = [*self.hidden.parameters(), *self.output.parameters()]
        pairs = list(zip(head.parameters(), head_parameters, strict=True))
        if self.method == "ws":
            pairs.append((model.logits, self.logits))
        if self.method == "am":
            pairs += zip(model.adapters.parameters(), self.adapters.parameters(), strict=True)
        assert len(pairs) == len(list(model.parameters())) == len(list(self.parameters()))
        return pairs

    def copy_parameters(self, model):
        for parameter, reference in self.pair_parameters(model):
            reference.data = parameter.detach().clone().view_as(reference)
        return self
