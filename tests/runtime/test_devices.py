"""The selection of devices, kernels and precisions, on simulated hardware."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from calmos_cache import CalmosError, extract
from calmos_cache.backbones import loading
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.backbones.encoder import PackedEncoder
from calmos_cache.backbones.kernels import Kernels
from calmos_cache.extraction import encode as encode_module
from calmos_cache.runtime import capabilities, devices
from calmos_cache.runtime.devices import resolve_devices, use_device
from calmos_cache.runtime.torch_modes import disable_tf32
from calmos_cache.runtime.workers import Workers
from tests.backbones.test_encoders import compute_mean_errors, encode_waveforms, load_test_encoder
from tests.support import ReferenceEncoder, make_waveform

NVIDIA_ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]


@pytest.fixture
def simulate_gpus(monkeypatch):
    def patch_cuda(*versions, architectures=NVIDIA_ARCHITECTURES, amd_name=None):
        gpus = [
            SimpleNamespace(name="Card", major=major, minor=minor, gcnArchName=amd_name) for major, minor in versions
        ]
        monkeypatch.setattr(torch.version, "hip", amd_name and "7.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpus[torch.device(device).index])

    return patch_cuda


@pytest.mark.parametrize(
    ("version", "device", "has_bfloat16"),
    [((7, 5), "cuda:0", False), ((8, 9), "cuda:0", True), ((9, 0), "cuda:0", True), ((13, 0), "cuda:0", True)],
)
def test_auto_selects_supported_gpu(simulate_gpus, version, device, has_bfloat16):
    simulate_gpus(version)
    assert resolve_devices("auto") == [device]
    assert Workers([device]).has_bfloat16 == has_bfloat16


def test_workers_have_bfloat16_only_if_every_device_has_it(simulate_gpus):
    simulate_gpus((9, 0), (7, 5), (8, 0))
    assert Workers(["cuda:0", "cuda:2"]).has_bfloat16
    assert not Workers(["cuda:0", "cuda:1"]).has_bfloat16


@pytest.mark.parametrize("version", [(6, 1), (7, 0), (11, 0)])
def test_gpu_without_kernels_is_skipped_or_rejected(simulate_gpus, caplog, version):
    simulate_gpus(version)
    assert resolve_devices("auto") == ["cpu"]
    assert f"sm_{version[0]}{version[1]}" in caplog.text
    for request in ("cuda", "cuda:all", "cpu,cuda:0"):
        with pytest.raises(CalmosError, match="no kernels for Card"):
            resolve_devices(request)
    simulate_gpus(version, (8, 0))
    assert resolve_devices("auto") == resolve_devices("cuda:all") == ["cuda:1"]


def test_rocm_support_depends_on_architecture_name(simulate_gpus):
    simulate_gpus((9, 0), architectures=["gfx90a", "gfx942"], amd_name="gfx90a:sramecc+:xnack-")
    assert resolve_devices("auto") == ["cuda:0"]
    assert not capabilities.has_cuda_extensions("cuda:0")
    simulate_gpus((9, 0), architectures=["gfx90a", "gfx942"], amd_name="gfx900")
    assert resolve_devices("auto") == ["cpu"]


def test_mps_is_allowed_where_available(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_devices("mps") == ["mps"]
    assert not Workers(["mps"]).has_bfloat16
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(CalmosError, match="no MPS device"):
        resolve_devices("mps")


class RejectFloat64OnMeta(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert not (isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64), operation
        return result


@pytest.mark.parametrize("variant", ["w2v-bert", "wav2vec2-group-bias", "wavlm-stable", "whisper"])
def test_float64_is_not_used_on_unsupported_device(get_backbone_directory, monkeypatch, variant):
    """The meta device simulates MPS."""
    monkeypatch.setattr(devices, "has_float64", lambda device: torch.device(device).type != "meta")
    backbone = loading.load_backbone(find_checkpoint(str(get_backbone_directory(variant))), None)
    with torch.no_grad(), RejectFloat64OnMeta():
        encoder = backbone.build_encoder(Kernels("meta", "fp32"))
        _, states = encoder.encode(encoder.pack_waveforms([make_waveform(4000), make_waveform(900)]))
        assert [state.device.type for state in states] == ["meta"] * 3


@pytest.mark.parametrize("failure", ["import", "launch"])
def test_triton_failure_selects_portable_kernels(backbone, monkeypatch, caplog, failure):
    class FailingKernels(Kernels):
        def build_attention(self, position, dropout):
            def launch_kernel(*arguments):
                raise RuntimeError("libcuda.so cannot be found")

            return launch_kernel

    module = SimpleNamespace(FusedKernels=FailingKernels) if failure == "launch" else None
    monkeypatch.setitem(sys.modules, "calmos_cache.backbones.fused", module)
    monkeypatch.setattr(loading, "has_cuda_extensions", lambda device: True)
    monkeypatch.setattr(loading, "has_bfloat16", lambda device: True)
    encoder, waveform = load_test_encoder(backbone, "bf16"), make_waveform(8000)
    assert "Triton failed" in caplog.text
    assert (
        compute_mean_errors(
            encode_waveforms(encoder, [waveform]), [ReferenceEncoder(backbone).compute_frames(waveform)]
        ).max()
        < 0.02
    )


def test_thread_count_respects_cpu_quota(monkeypatch, request):
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(8)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # which joblib treats as it does a cgroup's quota
    with use_device("cpu"):
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 8


def test_use_device_restores_current_gpu_and_tf32_after_error(monkeypatch):
    selected_indices = [0]

    def exchange_device(index):
        selected_indices.append(index)
        return selected_indices[-2]

    def fail_on_device():
        with use_device("cuda:1"):
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
            raise KeyError

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange_device)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange_device)
    with pytest.raises(KeyError):
        fail_on_device()
    assert selected_indices == [0, 1, 0]
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("precision", "allows_tf32"), [("fp32", False), ("bf16", True)])
@pytest.mark.usefixtures("bfloat16_cpu")
def test_encoding_disables_tf32_only_in_float32(label_table, backbone, monkeypatch, precision, allows_tf32):
    conv_precisions, encode = set(), PackedEncoder.encode

    def record_conv_precision(encoder, batch):
        conv_precisions.add(torch.backends.cudnn.conv.fp32_precision)
        return encode(encoder, batch)

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(PackedEncoder, "encode", record_conv_precision)
    monkeypatch.setattr(encode_module, "use_device", lambda device, allow_tf32: use_device("cuda", allow_tf32))
    extract(label_table, backbone, device="cpu", precision=precision, frames="none", part="1/20")
    assert conv_precisions == {"tf32" if allows_tf32 else "ieee"}


def test_tf32_stays_disabled_until_last_overlapping_context_exits():
    first, second = disable_tf32(), disable_tf32()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.cuda
def test_float32_convolution_gradient_is_exact_on_gpu():
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(4, 256, 512, generator=generator), torch.randn(256, 256, 5, generator=generator)

    def compute_gradient(device, dtype):
        leaf = weight.to(device, dtype).requires_grad_()
        with use_device(device):
            torch.conv1d(x.to(device, dtype), leaf).square().sum().backward()
        return leaf.grad.cpu()

    expected = compute_gradient("cpu", torch.float64)
    assert (compute_gradient("cuda", torch.float32) - expected).norm() / expected.norm() < 2e-5
