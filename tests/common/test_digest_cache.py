import os
import shutil
from importlib.metadata import version
from pathlib import PureWindowsPath

import pytest
import soundfile

from calmos_cache.audio import scanning
from calmos_cache.audio.recordings import Segment
from calmos_cache.audio.scanning import scan_files, scan_sources
from calmos_cache.backbones import checkpoints
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.common import digest_cache
from tests.support import make_waveform, write_audio


@pytest.fixture(autouse=True)
def digest_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CALMOS_MEMO_DIR", str(tmp_path / "digests"))
    monkeypatch.setattr(digest_cache, "MIN_TOTAL_BYTES", 0)
    monkeypatch.setattr(digest_cache, "MIN_FILE_AGE_SECONDS", -1)
    return tmp_path / "digests"


@pytest.fixture
def paths(tmp_path):
    return [write_audio(tmp_path / "audio" / f"{seed}.wav", make_waveform(800, seed)) for seed in range(3)]


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda argument: calls.append(argument) or function(argument))
    return calls


def modify_preserving_mtime(path):
    """Overwrite the last bytes, without changing the size or the modification time."""
    original_status = path.stat()
    while path.stat().st_ctime_ns == original_status.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(bytes(4))
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))


def test_only_changed_or_unusable_audio_is_decoded_again(paths, monkeypatch):
    paths[2].write_text("not audio")
    scan_files("", paths)
    modify_preserving_mtime(paths[1])
    expected, decoded_paths = scan_sources(paths), record_calls(monkeypatch, scanning, "open_audio")
    assert scan_files("", paths) == expected
    assert sorted(decoded_paths) == paths[1:]


def test_weights_are_rehashed_only_after_change(backbone, tmp_path, monkeypatch):
    copy, hash_calls = (
        shutil.copytree(backbone, tmp_path / "copy"),
        record_calls(monkeypatch, checkpoints, "compute_files_digest"),
    )
    first = find_checkpoint(str(copy))
    assert (find_checkpoint(str(copy)), len(hash_calls)) == (first, 1)
    modify_preserving_mtime(copy / "model.safetensors")
    assert find_checkpoint(str(copy)).feature_set_id != first.feature_set_id


def test_recently_modified_file_is_not_cached(paths, digest_directory, monkeypatch):
    monkeypatch.setattr(digest_cache, "MIN_FILE_AGE_SECONDS", 3600)
    assert scan_files("", paths) == scan_sources(paths)
    assert not digest_directory.exists()


def test_corrupt_or_unwritable_cache_is_ignored(paths, digest_directory):
    expected = scan_files("", paths)
    (cache_path,) = digest_directory.iterdir()
    content = cache_path.read_bytes()
    assert b",0.05," in content  # a duration
    for corrupt_content in (content[:50], b"null", content.replace(b",0.05,", b",0.04,")):
        cache_path.write_bytes(corrupt_content)
        assert scan_files("", paths) == expected
    shutil.rmtree(digest_directory)
    digest_directory.touch()
    assert scan_files("", paths) == expected


def test_cache_of_previous_decoder_revision_is_ignored(paths, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scanning, "get_decoder_versions", lambda: f"{soundfile.__libsndfile_version__} {version('av')}")
        scan_files("", paths)
    decoded_paths = record_calls(monkeypatch, scanning, "open_audio")
    scan_files("", paths)
    assert sorted(decoded_paths) == paths


def test_segments_are_cached_by_bounds(paths, monkeypatch):
    segments = [Segment(paths[0], 0, 0.02), Segment(paths[0], 0.02, None), paths[0]]
    expected, decoded_paths = scan_files("", segments), record_calls(monkeypatch, scanning, "open_audio")
    assert len({recording.digest for recording in expected}) == 3
    assert scan_files("", segments) == expected
    assert not decoded_paths


def test_paths_on_different_drives_have_no_common_prefix():
    local, remote = PureWindowsPath("C:/audio/a.wav"), PureWindowsPath("//server/share/audio/a.wav")
    assert scanning._find_common_prefix(local, remote) == []
    assert scanning._find_common_prefix(local, local.with_name("b.wav")) == ["C:\\", "audio"]
