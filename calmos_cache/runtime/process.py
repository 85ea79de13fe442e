"""Settings that cannot be restored, for the command line and worker processes only. This imports no torch."""

import ctypes
import gc
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_OLDEST_GENERATION = 2


def configure_process() -> None:
    """Tune glibc's allocator and oneDNN's caches. Call it before torch's first matrix product."""
    # By default torch and oneDNN each cache megabytes for each of 1,024 shapes, and every clip length is a new shape.
    for variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "256")
    if platform.libc_ver()[0] == "glibc":
        # By default freed tensors are unmapped, and the page faults that follow take up to 25% of the CPU time.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        for byte_count in (32 << 20, 256 << 20):  # older versions reject the second
            libc.mallopt(_M_MMAP_THRESHOLD, byte_count)


def reduce_garbage_collection() -> None:
    """Exempt what imports allocate: collections would traverse all of torch's modules, and free little."""
    module_count = 0

    def freeze_after_imports(phase: str, details: dict[str, int]) -> None:
        nonlocal module_count
        if details["generation"] == _OLDEST_GENERATION:  # a call of gc.collect, which must free frozen cycles too
            gc.unfreeze()
        elif phase == "start" and module_count != len(sys.modules):
            module_count = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_after_imports)
    gc.set_threshold(*gc.get_threshold()[:2], 10_000)
