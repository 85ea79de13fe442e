"""push and pull against a paramiko SFTP server on the loopback interface."""

import os
import socket
import stat
import threading
from contextlib import suppress
from functools import wraps
from pathlib import Path

import pytest

from calmos_cache import CalmosError, pull, push
from calmos_cache.store import remotes
from tests.store.caches import (
    assert_arrays_equal,
    assert_remote_planning_matches,
    flip_bit,
    invoke_cli,
    list_shard_paths,
    read_cache_contents,
)
from tests.support import snapshot_directory, write_synthetic_features

paramiko = pytest.importorskip("paramiko")

PASSWORD = "test-password-5512"


def translate_errors(method):
    @wraps(method)
    def call_method(*arguments):
        try:
            result = method(*arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return call_method


class FileHandle(paramiko.SFTPHandle):
    def stat(self):
        return paramiko.SFTPAttributes.from_stat(os.fstat(self.readfile.fileno()))


class DirectoryInterface(paramiko.SFTPServerInterface):
    """Serves `server.directory` as `/`."""

    def __init__(self, server):
        self.server = server

    def resolve_path(self, path):
        self.server.is_responsive.wait(30)
        return self.server.directory / self.canonicalize(path).lstrip("/")

    @translate_errors
    def list_folder(self, path):
        return [
            paramiko.SFTPAttributes.from_stat(child.stat(), child.name) for child in self.resolve_path(path).iterdir()
        ]

    @translate_errors
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(self.resolve_path(path).stat())

    @translate_errors
    def open(self, path, flags, attributes):
        if Path(path).name in self.server.denied_names:
            return paramiko.SFTP_PERMISSION_DENIED
        handle = FileHandle(flags)
        handle.readfile = handle.writefile = self.resolve_path(path).open("wb" if flags & os.O_WRONLY else "rb")
        return handle

    @translate_errors
    def mkdir(self, path, attributes):
        self.resolve_path(path).mkdir()

    @translate_errors
    def chattr(self, path, attributes):
        paramiko.SFTPServer.set_file_attr(str(self.resolve_path(path)), attributes)

    @translate_errors
    def posix_rename(self, old_path, new_path):
        self.resolve_path(old_path).replace(self.resolve_path(new_path))


class Server(paramiko.ServerInterface):
    def __init__(self, directory, listener):
        self.directory, self.listener = directory, listener
        self.url = f"sftp://ann:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}/team/cache"
        self.transports, self.denied_names, self.is_responsive = [], set(), threading.Event()
        self.is_responsive.set()

    def accept_connections(self):
        host_key = paramiko.ECDSAKey.generate()
        with suppress(OSError):  # the listener was shut down
            while True:
                connection, _ = self.listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(host_key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, DirectoryInterface)
                transport.start_server(threading.Event(), self)

    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == PASSWORD else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, channel_id):
        return paramiko.OPEN_SUCCEEDED


@pytest.fixture
def server(tmp_path, monkeypatch):
    # Keep the client away from the developer's keys and agent.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (directory := tmp_path / "server").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(directory, listener)
        threading.Thread(target=server.accept_connections, daemon=True).start()
        yield server
        server.is_responsive.set()
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
    for transport in server.transports:
        transport.close()


def test_concurrent_push_and_pull_round_trip(server, cache_directory, tmp_path):
    write_synthetic_features(cache_directory, width=128)
    assert push(server.url, frames=True).file_count == 8
    assert snapshot_directory(server.directory / "team/cache") == snapshot_directory(cache_directory)
    assert push(server.url, frames=True).file_count == 0
    assert pull(server.url, cache=tmp_path / "laptop", corpus="corpus", frames=True).file_count == 8
    assert snapshot_directory(tmp_path / "laptop") == snapshot_directory(cache_directory)
    for transport in server.transports:
        transport.join(10)
        assert not transport.is_active()


def test_push_repair_replaces_corrupt_shard(server, cache_directory, tmp_path):
    write_synthetic_features(cache_directory, clip_count=12)
    push(server.url, frames=True)
    flip_bit(list_shard_paths(server.directory / "team/cache", "means")[0])
    assert push(server.url, frames=True, repair=True).file_count == 1
    assert_arrays_equal(read_cache_contents(server.directory / "team/cache"), read_cache_contents())


def test_uploads_inherit_group_permissions(server, cache_directory):
    write_synthetic_features(cache_directory, clip_count=12)
    (remote_root := server.directory / "team/cache").mkdir(parents=True)
    remote_root.chmod(0o775)
    push(server.url)
    group_bits = {(path.is_dir(), path.stat().st_mode & stat.S_IRWXG) for path in remote_root.rglob("*")}
    assert group_bits == {(True, 0o070), (False, 0o060)}


def test_pull_names_unreadable_file_and_continues(server, cache_directory):
    write_synthetic_features(remote_root := server.directory / "team/cache", clip_count=12)
    server.denied_names.add(name := list_shard_paths(remote_root, "means")[0].name)
    with pytest.raises(CalmosError, match=f"{name}: permission denied"):
        pull(server.url, corpus="corpus")
    assert len(list_shard_paths(cache_directory, "means")) == 2


def test_unresponsive_server_times_out(server, monkeypatch):
    monkeypatch.setattr(remotes, "SFTP_TIMEOUT_SECONDS", 1)
    server.is_responsive.clear()
    with pytest.raises(CalmosError, match="TimeoutError"):
        pull(server.url)


def test_wrong_password_gives_one_line_without_credentials(server):
    result = invoke_cli("pull", server.url.replace(PASSWORD, "hunter2"))
    assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
    assert "AuthenticationException" in result.output
    assert "hunter2" not in result.output


def test_dry_run_and_ls_match_real_transfers(server, cache_directory, tmp_path):
    assert_remote_planning_matches(server.url, cache_directory, tmp_path)
    for arguments in ["ls"], ["ls", "--json"], ["push", "--dry-run"], ["pull", "--dry-run"]:
        output = invoke_cli(*arguments, server.url).output
        assert ("sftp://...@127.0.0.1" in output, PASSWORD in output) == (True, False)
