"""Run jobs in this process, in a worker process for each of several devices, or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log
from calmos_cache.runtime.capabilities import has_bfloat16
from calmos_cache.runtime.devices import resolve_devices
from calmos_cache.runtime.process import configure_process

_worker_device = "cpu"  # assigned in each local worker process


class Workers:
    """The base class has one worker: the calling process."""

    in_process = True

    def __init__(self, devices: list[str]) -> None:
        self.devices, self.worker_count = devices, len(devices)

    @property
    def has_bfloat16(self) -> bool:
        """Whether every worker has bfloat16 instructions, since a run has one precision."""
        return all(map(has_bfloat16, self.devices))

    def map[Job, Result](self, function: Callable[[Job, str], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Yield each `function(job, device)` in order of completion. `function` must be idempotent."""
        return (function(job, self.devices[0]) for job in jobs)


class _LocalWorkers(Workers):
    in_process = False

    def map[Job, Result](self, function: Callable[[Job, str], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        from joblib import Parallel, delayed
        from joblib.externals import loky

        device_queue = loky.backend.get_context().SimpleQueue()  # each process takes one device as it starts
        for device in self.devices:
            device_queue.put(device)
        parallel = Parallel(
            self.worker_count, "loky", "generator_unordered", batch_size=1, max_nbytes=None,
            initializer=_initialize_local_worker, initargs=(device_queue,), idle_worker_timeout=10**6,
        )  # fmt: skip
        try:
            yield from parallel(delayed(_run_local_job)(function, job) for job in jobs)
        except loky.process_executor.TerminatedWorkerError as error:
            raise CalmosError(
                "A worker died, perhaps out of memory. Free some memory, and run the command again to resume."
            ) from error
        finally:
            loky.get_reusable_executor(reuse=True).shutdown(kill_workers=True)  # frees the devices' memory


def _initialize_local_worker(device_queue: Any) -> None:
    from joblib.externals.loky import process_executor

    global _worker_device
    _worker_device = device_queue.get()
    configure_process()
    # loky would replace a worker that has grown by 300 MB, which is any worker that has loaded a model.
    process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")


def _run_local_job[Job, Result](function: Callable[[Job, str], Result], job: Job) -> Result:
    return function(job, _worker_device)


class _ClusterWorkers(Workers):
    in_process = False

    def __init__(self, client: Any, device: str) -> None:
        self.client, self.device = client, device  # each worker resolves `device` for its host
        self.worker_count = max(len(client.nthreads()), 1)

    @property
    def has_bfloat16(self) -> bool:
        by_worker = self.client.run(lambda device: has_bfloat16(resolve_devices(device)[0]), self.device)
        return all(by_worker.values())

    def map[Job, Result](self, function: Callable[[Job, str], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        from distributed import KilledWorker, as_completed

        futures = (self.client.submit(_run_cluster_job, function, job, self.device, pure=False) for job in jobs)
        try:
            for future in as_completed(futures, loop=self.client.loop):  # the scheduler resubmits a dead worker's jobs
                yield future.result()
        except KilledWorker as error:
            raise CalmosError("One job killed several workers, perhaps out of memory. See their logs.") from error


def _run_cluster_job[Job, Result](function: Callable[[Job, str], Result], job: Job, device: str) -> Result:
    configure_process()  # for each job, since workers can join at any time
    return function(job, resolve_devices(device)[0])


@contextmanager
def start_workers(device: str, scheduler: str | None) -> Iterator[Workers]:
    """Yield the workers for the values of --device and --scheduler."""
    if not scheduler:
        devices = resolve_devices(device)
        yield Workers(devices) if len(devices) == 1 else _LocalWorkers(devices)
        return
    if "," in device or device == "cuda:all":
        raise CalmosError(
            f"With --scheduler, each worker has one device, but --device is {device}. Start a worker for each."
        )
    try:
        from distributed import Client
    except ImportError as error:
        raise CalmosError("--scheduler needs Dask. Install calmos-cache with its [dask] extra.") from error
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CalmosError(f"No Dask scheduler responds at {scheduler}. Start one with `dask scheduler`.") from error
    with client:
        if not client.nthreads():
            log.warning("Waiting for a worker to join %s. Start one with `dask worker`.", scheduler)
            client.wait_for_workers(1)
        yield _ClusterWorkers(client, device)
