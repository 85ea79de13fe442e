"""The pool of reader processes.

Threads suffice for long or few files. Reading a short file is mostly Python code, so thousands of them need processes.
"""

import multiprocessing.util
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from joblib import cpu_count
from joblib.externals import loky

from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import create_temporary_name

MIN_FILES_FOR_SUBPROCESSES = 1000  # starting processes takes about as long as reading these
_IDLE_TIMEOUT_SECONDS = 60  # after which a process exits, even if its parent was killed
_submit_lock = threading.Lock()


def get_reader_count() -> int:
    return min(cpu_count(), 8)


def should_use_subprocesses(file_count: int) -> bool:
    is_daemon = multiprocessing.current_process().daemon  # such as a Dask worker, which cannot have children
    return file_count >= MIN_FILES_FOR_SUBPROCESSES and cpu_count() >= 4 and not is_daemon


def start_subprocesses(module_name: str) -> None:
    """Start the processes, which import `module_name`, and return at once."""
    with _submit_lock, suppress(loky.process_executor.TerminatedWorkerError):  # the next read reports it
        for _ in range(get_reader_count()):
            _get_pool(os.getpid()).submit(_import_module, module_name)


def _import_module(name: str) -> None:
    import_module(name)  # a module cannot be pickled, so it is not returned


def read_in_subprocess[Result](
    function: Callable[..., tuple[Result, list[np.ndarray]]], *arguments: object
) -> tuple[Result, list[np.ndarray]]:
    """Call `function`, which returns a result and float32 vectors.

    The vectors return through a file, because a pipe would wait for the GIL after every 64 kB.
    """
    path = Path(tempfile.gettempdir(), create_temporary_name())
    try:
        result, payload = _run_in_subprocess(_call_and_write_arrays, path, function, *arguments)
        if isinstance(payload, list):
            return result, payload
        samples = np.fromfile(path, np.float32)
        return result, [samples[start:stop] for start, stop in pairwise(payload)]
    finally:
        path.unlink(missing_ok=True)


def _call_and_write_arrays[Result](
    path: Path, function: Callable[..., tuple[Result, list[np.ndarray]]], *arguments: object
) -> tuple[Result, tuple[int, ...] | list[np.ndarray]]:
    """Return the result with the arrays' offsets in `path`, or with the arrays if they were not written."""
    result, arrays = function(*arguments)
    if arrays:
        with suppress(OSError):  # the temporary directory may be full
            path.touch(0o600, exist_ok=False)
            with path.open("wb") as file:
                file.writelines(array.data for array in arrays)
            return result, tuple(accumulate(map(len, arrays), initial=0))
    return result, arrays


def _run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    try:
        with _submit_lock:
            future = _get_pool(os.getpid()).submit(function, *arguments)
        return future.result()
    except loky.process_executor.TerminatedWorkerError as error:
        _get_pool.cache_clear()
        raise CalmosError(
            "An audio decoding process terminated, perhaps out of memory. Free some memory, and run the command again."
        ) from error


@cache
def _get_pool(process_id: int) -> loky.ProcessPoolExecutor:
    """Cached by `process_id`, because a forked child cannot use its parent's pool."""
    pool = loky.ProcessPoolExecutor(
        get_reader_count(),
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    # A child of multiprocessing would otherwise wait for the idle timeout when it exits.
    multiprocessing.util.Finalize(None, pool.shutdown, exitpriority=100)
    return pool
