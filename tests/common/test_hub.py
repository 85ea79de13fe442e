"""Downloads through the real client, from a loopback server that answers as the Hub does."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from calmos_cache import CalmosError, load_model
from calmos_cache.backbones.checkpoints import find_checkpoint

COMMIT = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    """`server.failures` maps a file name to an HTTP status, or to "truncated"."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.server.requested_names.append(name)
        path, failure = self.server.directory / name, self.server.failures.get(name)
        status = failure if isinstance(failure, int) else 200 if path.is_file() else 404
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        if status == 404 and not failure:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET" and failure != "truncated":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(backbone, tmp_path, monkeypatch):
    """Serves a repository that has its weights in both formats."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory = shutil.copytree(backbone, tmp_path / "repository")
        server.failures, server.requested_names = {}, []
        torch.save(load_file(backbone / "model.safetensors"), server.directory / "pytorch_model.bin")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def get_feature_set_id(backbone):
    return find_checkpoint(str(backbone)).feature_set_id


def test_requests_only_uncached_files_and_branches(hub, backbone):
    expected_id = get_feature_set_id(backbone)
    assert get_feature_set_id("wavlm-large") == expected_id
    hub.requested_names.clear()
    assert get_feature_set_id("wavlm-large") == get_feature_set_id(f"microsoft/wavlm-large@{COMMIT}") == expected_id
    assert hub.requested_names == []
    assert get_feature_set_id("wavlm-large@main") == expected_id
    assert hub.requested_names == ["config.json"]


@pytest.mark.parametrize("failure", [403, 404, 429, 500, 503, "truncated"])
def test_failed_request_does_not_select_other_weights(hub, backbone, failure):
    hub.failures["model.safetensors"] = failure
    cause = "RemoteProtocolError" if failure == "truncated" else f"HTTP {failure}"
    with pytest.raises(CalmosError, match=f"microsoft/wavlm-large.*{cause}"):
        find_checkpoint("wavlm-large")
    assert "pytorch_model.bin" not in hub.requested_names
    hub.failures.clear()
    assert get_feature_set_id("wavlm-large") == get_feature_set_id(backbone)


def test_cached_bin_weights_need_no_request(hub, tmp_path):
    (hub.directory / "model.safetensors").unlink()
    expected_id = get_feature_set_id(hub.directory)
    assert get_feature_set_id("wavlm-large") == expected_id
    shutil.rmtree(next(tmp_path.glob("downloads/*/.no_exist")))  # as when another tool made the download
    hub.requested_names.clear()
    assert get_feature_set_id("wavlm-large") == expected_id
    assert hub.requested_names == []


@pytest.mark.parametrize("load", [find_checkpoint, load_model])
def test_error_names_offline_mode(hub, monkeypatch, load):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CalmosError, match="HF_HUB_OFFLINE"):
        load("owner/name")
