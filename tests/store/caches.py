"""Helpers that read, compare and corrupt caches."""

import errno
import os
from contextlib import contextmanager
from dataclasses import replace

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from calmos_cache import list_cache, open_cache, pull, push
from calmos_cache.cli import main
from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.store.files import list_content_files, write_if_absent
from calmos_cache.store.remotes import redact_credentials
from tests.support import write_synthetic_features


def read_cache_contents(cache=None, corpus="corpus", backbone="synthetic"):
    features = open_cache(cache).features(corpus, backbone)
    return [features.clips.write_csv(), features.mean, *map(features.frames, features.ids)]


def assert_arrays_equal(actual, expected):
    assert len(actual) == len(expected)
    assert all(map(np.array_equal, actual, expected))


def list_shard_paths(root, tier):
    return [path for directory in root.glob(f"features/*/{tier}") for path in list_content_files(directory, ".h5")]


def write_document(directory, content):
    data = encode_canonical_json(content)
    write_if_absent(directory / f"{compute_digest(data)}.json", data)


def measure_directory_size(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def flip_bit(path, position=None, bit=0):
    """The default `position` is in the last value of a shard."""
    if position is None:
        with h5py.File(path) as file:
            position = file["values"].id.get_offset() + file["values"].nbytes - 1
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)
    return path


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


@contextmanager
def deny_listing(directory):
    """Simulate a directory without read permission. Real permissions do not apply to root."""

    def wrap_listing(list_directory):
        def list_or_deny(path):
            if str(path) == str(directory):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return list_directory(path)

        return list_or_deny

    with pytest.MonkeyPatch.context() as patch:
        for name in "listdir", "scandir":
            patch.setattr(os, name, wrap_listing(getattr(os, name)))
        yield


def invoke_cli(*arguments, answer=None):
    """Run a command in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), input=answer, catch_exceptions=False)


def snapshot_tree(root):
    """Unlike `snapshot_directory`, this changes when a directory is created or a file is rewritten or renamed."""
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in [root, *root.rglob("*")]}


def save_revision(root, transform, records_dropped=True):
    """Apply `transform` to the current clips, and return the superseded revision."""
    history = open_cache(root).load_history("corpus")
    previous = history.get_current()
    revision = replace(previous, clips=transform(previous.clips), replaces=history.known_ids)
    if records_dropped:
        dropped_digests = {*previous.dropped_digests, *previous.digests}.difference(revision.digests)
        revision = replace(revision, dropped_digests=tuple(sorted(dropped_digests)))
    history.save(revision)
    return previous


def save_subset_corpus(root, name, offset, clip_count):
    """Add a corpus that shares a range of clips with `corpus`."""
    revision = open_cache(root).load_revision("corpus")
    open_cache(root).load_history(name).save(
        replace(revision, name=name, clips=revision.clips.slice(offset, clip_count))
    )


def assert_dry_run_matches(transfer, url, watched_directory, **options):
    """The dry run must change nothing in `watched_directory`, and return what the real transfer then does."""
    original_state = snapshot_tree(watched_directory)
    planned = transfer(url, **options, dry_run=True)
    assert snapshot_tree(watched_directory) == original_state
    assert planned == transfer(url, **options)
    return planned


def assert_remote_planning_matches(url, cache_directory, watched_directory):
    """Check dry runs and `list_cache` on the empty remote `url`."""
    write_synthetic_features(cache_directory, clip_count=12)
    save_subset_corpus(cache_directory, "part", 0, 4)
    assert assert_dry_run_matches(push, url, watched_directory, corpus="part").file_count == 5
    assert_dry_run_matches(push, url, watched_directory, frames=True)
    copy = watched_directory / "copy"
    assert_dry_run_matches(pull, url, watched_directory, cache=copy, corpus="part")
    assert_dry_run_matches(pull, url, watched_directory, cache=copy, frames=True)
    pull(url, cache=(mirror := watched_directory / "mirror"), frames=True)
    original_state = snapshot_tree(watched_directory)
    assert list_cache(url) == list_cache(mirror) | {"location": redact_credentials(url)}
    assert snapshot_tree(watched_directory) == original_state
