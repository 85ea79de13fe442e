import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from distributed import Client

from calmos_cache import CalmosError, extract, open_cache, probe
from calmos_cache.runtime.workers import Workers, _LocalWorkers, start_workers
from tests.support import compute_relative_error, write_corpus


def assert_matches_single_process(table, backbone, tmp_path):
    extract(table, backbone, precision="fp32", cache=tmp_path / "serial")
    actual, expected = (open_cache(cache).features("corpus", backbone.name) for cache in (None, tmp_path / "serial"))
    assert compute_relative_error(actual.mean, expected.mean).max() < 1e-5
    assert max(compute_relative_error(actual.frames(id), expected.frames(id)).max() for id in actual.ids) < 1e-3


def test_parts_cover_each_clip_once(label_table, backbone, tmp_path):
    encoded_counts = [
        extract(label_table, backbone, precision="fp32", part=f"{i}/5")[0].encoded for i in (3, 1, 2, 5, 4)
    ]
    assert encoded_counts == [2, 3, 3, 2, 2]
    assert_matches_single_process(label_table, backbone, tmp_path)


def test_local_workers_match_single_process(label_table, backbone, tmp_path):
    extract(label_table, backbone, precision="fp32", device="cpu,cpu")
    assert_matches_single_process(label_table, backbone, tmp_path)
    serial, parallel = (
        probe("corpus", out=tmp_path / device, method="ridge,ll,ws", epochs=2, precision="fp32", device=device)
        for device in ("cpu", "cpu,cpu")
    )
    assert (serial.predictions["prediction"] - parallel.predictions["prediction"]).abs().max() < 1e-3


def test_local_workers_get_distinct_devices():
    def get_process_and_device(job, device):
        time.sleep(0.3)
        return os.getpid(), device

    assignments = set(_LocalWorkers(["first", "second"]).map(get_process_and_device, range(12)))
    assert sorted(device for _, device in assignments) == ["first", "second"]


def test_cluster_finishes_after_worker_is_killed(backbone, cache_directory, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    address, table = f"tcp://127.0.0.1:{port}", write_corpus(tmp_path / "corpus", 120)

    with ExitStack() as stack:

        def start_dask(*arguments):
            loopback_options = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
            process = subprocess.Popen([sys.executable, "-m", "dask", *arguments, *loopback_options], cwd=tmp_path)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        pool = stack.enter_context(ThreadPoolExecutor(1))
        start_dask("scheduler", "--port", str(port))
        workers = [start_dask("worker", address, "--no-nanny", "--nthreads", "1", "--name", str(i)) for i in range(2)]
        client = stack.enter_context(Client(address, timeout=60, set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        addresses = {info["name"]: worker for worker, info in client.scheduler_info()["workers"].items()}

        with start_workers("cpu", address) as cluster:
            assert cluster.has_bfloat16 == Workers(["cpu"]).has_bfloat16

        extraction = pool.submit(extract, table, backbone, precision="fp32", scheduler=address)
        while not client.processing()[addresses[0]]:
            assert not extraction.done(), extraction.result()
            time.sleep(0.02)
        workers[0].kill()
        assert extraction.result(timeout=180)[0].encoded == 120
        assert len(client.nthreads()) == 1
        assert len(probe("corpus", out=tmp_path / "out", method="ridge", scheduler=address).results) == 4
    assert_matches_single_process(table, backbone, tmp_path)


def test_cluster_rejects_device_list(label_table, backbone):
    with pytest.raises(CalmosError, match="each worker has one device"):
        extract(label_table, backbone, device="cuda:all", scheduler="tcp://127.0.0.1:1")
