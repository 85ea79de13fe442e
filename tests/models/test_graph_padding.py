"""The padded grid of the CUDA graphs, on a CPU and without capture."""

import torch

from calmos_cache.backbones import attention as attention_kernels
from calmos_cache.backbones.autograd import DropoutSeed
from calmos_cache.models import attention
from calmos_cache.training.batches import WindowBatch, WindowChunk


def test_padded_grid_matches_packed_outputs_and_gradients(monkeypatch):
    captured_shapes = []

    def skip_capture(function, samples, **options):
        captured_shapes.append(tuple(samples[1].shape))
        return function

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", skip_capture)
    monkeypatch.setattr(attention_kernels, "compute_clip_attention", attention_kernels.compute_padded_attention)
    generator = torch.Generator().manual_seed(0)
    head = attention.TransformerHead(1, 16, generator)
    windows = [torch.randn(length, 16, generator=generator) for length in (5, 40, 17)]
    chunk = WindowChunk(lambda: windows, DropoutSeed(1, [(0, 0), (1, 0), (2, 0)]), is_full_step=True)

    def compute_step(use_graphs):
        monkeypatch.setattr(attention, "has_cuda_extensions", lambda device: use_graphs)
        outputs = head(WindowBatch([chunk], [1, 1, 1]))
        return outputs, torch.autograd.grad(outputs.sum(), list(head.parameters()))

    torch.testing.assert_close(compute_step(True), compute_step(False))
    assert captured_shapes == [(3, 64)]
