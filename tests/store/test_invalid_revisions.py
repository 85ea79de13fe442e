"""Every revision file whose name is its digest gives a result or a CalmosError."""

import pytest

from calmos_cache import list_cache, open_cache
from calmos_cache.common.digests import compute_digest
from tests.mutations import mutate_json, run_mutation_trials
from tests.support import write_synthetic_features
from tests.targets import add_targets


@pytest.mark.parametrize("has_targets", [False, True])
def test_mutated_revision_loads_or_raises_calmos_error(cache_directory, get_trial_count, has_targets):
    write_synthetic_features(cache_directory, clip_count=6, has_frames=False)
    if has_targets:
        add_targets(cache_directory)
    original, directory = open_cache().load_revision("corpus").serialize_document(), cache_directory / "corpora/corpus"

    def load_revision(data):
        for path in directory.iterdir():
            path.unlink()
        (directory / f"{compute_digest(data)}.json").write_bytes(data)
        revision = open_cache().load_revision("corpus")
        assert all(view.labels_digest for view in [revision, *map(revision.select_target, revision.targets)])
        assert list_cache()["corpora"][0]["revision"] == revision.id
        features = open_cache().features("corpus", "synthetic", skip_missing=True)
        assert len(features.mean) == len(features.ids)

    outcomes = run_mutation_trials(original, mutate_json, load_revision, get_trial_count(100, 4000))
    assert outcomes.keys() == {"accepted", "rejected"}
