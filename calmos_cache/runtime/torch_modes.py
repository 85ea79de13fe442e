"""Isolation from the caller's torch state: its modes, and the thread pools that a fork leaves unusable."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

_get_first_process_id = cache(os.getpid)  # a forked child inherits the value, and a spawned child does not
_tf32_lock = threading.Lock()
_saved_conv_precisions: list[str] = []  # one for each open `disable_tf32` context; the first is the caller's


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Stop cuDNN from rounding float32 inputs to 10 bits. The flag is global, so the last thread out restores it."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _tf32_lock:
        _saved_conv_precisions.append(convolutions.fp32_precision)
        convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _tf32_lock:
            convolutions.fp32_precision = _saved_conv_precisions.pop()


@contextmanager
def disable_autocast() -> Iterator[None]:
    """Only `--precision` may select the dtype of products, since caches and results record it."""
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def enable_training() -> Iterator[None]:
    """Override an enclosing `no_grad`, `inference_mode` or `autocast`."""
    with torch.inference_mode(False), torch.enable_grad(), disable_autocast():
        yield


def is_forked_child() -> bool:
    """Whether this process was forked after the first call. The thread pools of polars and OpenMP then deadlock."""
    return _get_first_process_id() != os.getpid()


def limit_threads_after_fork() -> None:
    if is_forked_child():
        torch.set_num_threads(1)
