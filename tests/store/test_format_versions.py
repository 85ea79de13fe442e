"""Each file type has an independent format version."""

import pytest

from calmos_cache import CalmosError, open_cache, verify
from calmos_cache.store import feature_sets, revisions, shards
from tests.store.caches import assert_arrays_equal, read_cache_contents
from tests.support import snapshot_directory, write_synthetic_features


@pytest.mark.parametrize(
    ("module", "constant", "pattern"),
    [
        (shards, "SHARD_FORMAT", "features/*/*/*.h5"),
        (feature_sets, "DESCRIPTION_FORMAT", "features/*/*.json"),
        (revisions, "REVISION_FORMAT", "corpora/*/*.json"),
    ],
)
def test_raising_one_version_affects_no_other_file_type(
    cache_directory, tmp_path, monkeypatch, module, constant, pattern
):
    write_synthetic_features(cache_directory, clip_count=12)
    expected = read_cache_contents()
    revision_id = open_cache().load_revision("corpus").id
    newer_root = tmp_path / "newer"
    with monkeypatch.context() as patch:
        patch.setattr(module, constant, 2)
        assert_arrays_equal(read_cache_contents(), expected)
        assert open_cache().load_revision("corpus").id == revision_id
        assert not verify().faults
        write_synthetic_features(newer_root, clip_count=12)
        assert_arrays_equal(read_cache_contents(newer_root), expected)

    changed_files = snapshot_directory(newer_root).items() - snapshot_directory(cache_directory).items()
    assert {newer_root / path for path, _ in changed_files} == set(newer_root.glob(pattern))
    with pytest.raises(CalmosError, match=r"has format 2.*Upgrade"):
        read_cache_contents(newer_root)
