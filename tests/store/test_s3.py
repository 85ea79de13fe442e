"""push and pull against a real S3 server: SeaweedFS, on the loopback interface."""

import json
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from calmos_cache import CalmosError, list_cache, open_cache, pull, push
from calmos_cache.store.feature_sets import list_feature_sets
from calmos_cache.store.layout import FeatureSpec
from calmos_cache.store.remotes import Remote
from calmos_cache.store.shards import Segment, write_shard
from calmos_cache.store.verification import verify
from tests.store.caches import (
    assert_arrays_equal,
    assert_remote_planning_matches,
    invoke_cli,
    list_shard_paths,
    read_cache_contents,
)
from tests.store.processes import CommandProcess
from tests.support import snapshot_directory, write_synthetic_features

s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed on the PATH, as in .ci/run")

KEY, SECRET = "TESTKEY4471", "test-secret-9083"


class Server:
    def __init__(self, directory):
        self.directory = directory
        names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        with ExitStack() as stack:
            self.ports = {
                name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names
            }
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (directory / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        options = {
            **self.ports, "dir": self.directory, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256, "volume.max": 30, "s3.port.iceberg": 0, "s3.config": "users.json",
            "filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock", "master.electionTimeout": "1s",
        }  # fmt: skip
        with (self.directory / "log").open("a") as log:
            arguments = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(arguments, cwd=self.directory, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(Exception):
                client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.endpoint, skip_instance_cache=True)
                client.makedirs("team", exist_ok=True)
                client.pipe("team/ready", b"ready")
                return
            time.sleep(0.2)
        self.stop()
        pytest.fail((self.directory / "log").read_text()[-3000:])

    def stop(self):
        self.process.kill()
        self.process.wait()
        for port in self.ports.values():  # it has no option to put these elsewhere
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(directory := tmp_path_factory.mktemp("s3"))
    settings = {
        "ENDPOINT_URL": server.endpoint, "ENDPOINT_URL_S3": server.endpoint, "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1",
        "CONFIG_FILE": str(directory / "none"), "SHARED_CREDENTIALS_FILE": str(directory / "none"),
    }  # fmt: skip
    with pytest.MonkeyPatch.context() as patch:
        for name in "PROFILE", "SESSION_TOKEN":
            patch.delenv(f"AWS_{name}", raising=False)
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", "127.0.0.1")
        server.start()
        yield server
        server.stop()


@pytest.fixture
def url(server):
    return f"s3://team/{uuid.uuid4().hex}"


def add_shards(root, shard_count, rows=1):
    """Frames of clips that are in no corpus."""
    (feature_set,) = list_feature_sets(root)
    for clip in range(shard_count):
        segment = Segment(f"f{clip:031x}", np.full((1, rows, feature_set.width), clip, np.float16))
        write_shard(feature_set.directory, FeatureSpec("frames", "fp32", "float16", (0,)), [segment])


def test_push_and_pull_round_trip(cache_directory, tmp_path, url, get_trial_count):
    write_synthetic_features(cache_directory)
    add_shards(
        cache_directory, 1, rows=get_trial_count(35_000, 3_500_000)
    )  # in full, large enough that s3fs sends it in parts
    assert push(url, frames=True).file_count == 9
    local_cache = tmp_path / "local_cache"
    assert pull(url, cache=local_cache, corpus="corpus", frames=True).file_count == 8
    assert_arrays_equal(read_cache_contents(local_cache), read_cache_contents())
    assert pull(url, cache=local_cache, frames=True).file_count == 1
    assert snapshot_directory(local_cache) == snapshot_directory(cache_directory)
    assert not any(text.encode() in data for data in snapshot_directory(local_cache).values() for text in (KEY, SECRET))


def test_listing_is_paginated(cache_directory, tmp_path, url, get_trial_count):
    write_synthetic_features(cache_directory)
    add_shards(cache_directory, get_trial_count(30, 1050))  # in full, more than one listing gives
    push(url, frames=True)
    pull(url, cache=tmp_path / "local_cache", frames=True)
    assert snapshot_directory(tmp_path / "local_cache") == snapshot_directory(cache_directory)
    assert push(url, frames=True).file_count == 0


def test_wrong_key_or_bucket_gives_one_line_without_credentials(cache_directory, url, monkeypatch):
    write_synthetic_features(cache_directory, clip_count=12)
    assert "There is no cache at s3://absent/cache" in invoke_cli("pull", "s3://absent/cache").output
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    for command in "push", "pull":
        result = invoke_cli(command, url)
        assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
        assert "PermissionError" in result.output
        assert not any(text in result.output for text in (KEY, "hunter2"))


def test_transfer_resumes_after_server_restart(cache_directory, tmp_path, url, server, monkeypatch):
    write_synthetic_features(cache_directory)
    add_shards(cache_directory, 100, rows=5_000)
    upload, uploaded_paths = Remote.upload_file, []

    def upload_and_stop(self, source, path):
        uploaded_paths.append(path)
        if len(uploaded_paths) == 30:
            threading.Timer(0.005, server.stop).start()
        upload(self, source, path)

    with monkeypatch.context() as patch, pytest.raises(CalmosError, match=f"Cannot write {url}.*resumes"):
        patch.setattr(Remote, "upload_file", upload_and_stop)
        push(url, frames=True)
    server.start()
    assert 0 < push(url, frames=True).present_count < 100

    run = CommandProcess("pull", url, "--cache", local_cache := tmp_path / "local_cache", "--frames")
    while len(list_shard_paths(local_cache, "frames")) < 10 and run.process.is_alive():
        time.sleep(0.002)
    server.stop()
    status, output = run.wait_for_exit()
    assert (status, len(output.splitlines())) == (1, 1), output
    assert not verify(local_cache).faults
    assert len(open_cache(local_cache).features("corpus", "synthetic").mean) == 150
    server.start()
    missing_count = len(list_shard_paths(cache_directory, "frames")) - len(list_shard_paths(local_cache, "frames"))
    assert pull(url, cache=local_cache, frames=True).file_count == missing_count > 0
    assert snapshot_directory(local_cache) == snapshot_directory(cache_directory)


def test_dry_run_and_ls_match_real_transfers(cache_directory, tmp_path, url):
    assert_remote_planning_matches(url, cache_directory, tmp_path)
    assert "There is no cache at s3://absent/cache" in invoke_cli("ls", "s3://absent/cache").output
    assert list_cache(f"{url}/")["bytes"] == list_cache(url)["bytes"]
