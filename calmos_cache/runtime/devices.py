"""Device selection, and the torch settings that apply while one is in use."""

import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from joblib import cpu_count

from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log
from calmos_cache.runtime.capabilities import find_incompatibility, has_float64
from calmos_cache.runtime.torch_modes import disable_tf32


def resolve_devices(request: str) -> list[str]:
    """Convert `auto`, `cuda:all` or a comma-separated list to torch's device names, one for each worker."""
    if request == "cpu":  # querying GPUs would load their driver
        return [request]
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    with warnings.catch_warnings(action="ignore"):  # torch warns of the same incompatibility
        incompatibilities = {f"cuda:{index}": find_incompatibility(f"cuda:{index}") for index in range(gpu_count)}
    usable_gpus = [name for name, incompatibility in incompatibilities.items() if not incompatibility]
    if request == "auto":
        if gpu_count and not usable_gpus:
            log.warning("Using the CPU, since %s.", incompatibilities["cuda:0"])
        return usable_gpus[:1] or ["cpu"]
    names = [re.sub("^cuda$", "cuda:0", name.strip()) for name in request.split(",")]
    if request == "cuda:all":
        names = usable_gpus or ["cuda:0"]
    for name in names:
        if not re.fullmatch(r"cpu|mps|cuda:\d+", name):
            raise CalmosError(f"--device cannot be {name!r}. Pass auto, cpu, mps, cuda, cuda:N, cuda:all or a list.")
        if name == "mps" and not torch.backends.mps.is_available():
            raise CalmosError(f"--device {request}: torch detects no MPS device. Pass --device auto.")
        if name.startswith("cuda") and name not in usable_gpus:
            reason = incompatibilities.get(name, f"torch detects {gpu_count} CUDA devices")
            raise CalmosError(f"--device {request}: {reason}. Pass --device auto.")
    return names


def select_float64_device(device: str | torch.device) -> torch.device:
    """Return `device`, or the CPU if `device` has no float64."""
    return torch.device(device if has_float64(device) else "cpu")


@contextmanager
def use_device(device: str | torch.device, allow_tf32: bool = False) -> Iterator[None]:
    """Limit torch's threads to the CPU quota. On a GPU, also make it current, and disable TF32 unless `allow_tf32`.

    All three are restored on exit, so the context must enclose the backward pass and every use of a lazy iterator.
    """
    device, thread_count = torch.device(device), torch.get_num_threads()
    with ExitStack() as stack:
        if thread_count > cpu_count():  # torch counts the host's cores, joblib a container's CPU quota
            torch.set_num_threads(cpu_count())
            stack.callback(torch.set_num_threads, thread_count)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # otherwise pinning memory initializes GPU 0 in each worker
            if not allow_tf32:
                stack.enter_context(disable_tf32())
        yield


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy without waiting for the work that is queued on a GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@contextmanager
def partition_cores(max_thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of up to `max_thread_count` threads, which divide torch's cores equally."""
    core_count = torch.get_num_threads()
    thread_count = max(1, min(max_thread_count, core_count))

    def initialize_thread() -> None:
        torch.get_num_threads()  # triggers torch's per-thread initialization, which would undo the next line
        torch.set_num_threads(core_count // thread_count)

    pool = ThreadPoolExecutor(thread_count, initializer=initialize_thread)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)
