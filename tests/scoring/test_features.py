import weakref

import numpy as np
import pytest

from calmos_cache import extract, load_model
from calmos_cache.audio.loading import Window
from calmos_cache.extraction.encode import WindowFeatures
from calmos_cache.scoring import features
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.feature_source import CachedFeatures
from tests.scoring.support import BF16_TOLERANCE, HIGH_FREQUENCY_TONE
from tests.support import make_waveform, snapshot_directory


@pytest.mark.usefixtures("bfloat16_cpu")
def test_cache_requires_same_weights_and_sufficient_precision(
    study_directory, backbone, get_backbone_directory, cache_directory, encoded_digests
):
    directory = study_directory / "corpus" / "wav"
    extract(directory, backbone, precision="bf16", frames=4, part="1/2")
    extract(directory, get_backbone_directory("hubert-stable"), precision="fp32")
    expected = load_model(study_directory / "ridge", precision="bf16", cache=study_directory / "cache").predict(
        directory
    )
    assert not encoded_digests
    snapshot = snapshot_directory(cache_directory)
    for method, precision, counts in [("ridge", "bf16", range(1, 60)), ("ridge", "fp32", [60]), ("am", "bf16", [60])]:
        encoded_digests.clear()
        scores = load_model(study_directory / method, backbone, precision=precision).predict(directory)
        assert len(encoded_digests) in counts
        if method == "ridge":
            np.testing.assert_allclose(scores, expected, atol=BF16_TOLERANCE)
    assert snapshot_directory(cache_directory) == snapshot
    rows = load_model(study_directory / "ridge", backbone, precision="fp32").score("wav")
    assert rows["problem"].str.contains("the cache lacks its features in fp32").sum() == 60


def test_cached_features_are_released_after_scoring(study_directory, monkeypatch):
    references, live_counts, read_means = [], [], CachedFeatures.read_means

    def track_means(source, digests):
        means = read_means(source, digests)
        references.append(weakref.ref(means))
        live_counts.append(sum(reference() is not None for reference in references))
        return means

    monkeypatch.setattr(CachedFeatures, "read_means", track_means)
    monkeypatch.setattr("calmos_cache.scoring.features._READ_BATCH_SIZE", 1)
    monkeypatch.setattr("calmos_cache.scoring.passes.HEAD_BATCH_SIZE", 1)
    assert (
        len(load_model(study_directory / "ridge", cache=study_directory / "cache").predict("corpus"))
        == len(live_counts)
        == 60
    )
    assert max(live_counts) <= 2


def test_cache_is_indexed_once(study_directory, backbone, monkeypatch):
    tiers, index_windows = [], FeatureSet.index_windows

    def record_tier(feature_set, spec, *arguments):
        tiers.append(spec.tier)
        return index_windows(feature_set, spec, *arguments)

    monkeypatch.setattr(FeatureSet, "index_windows", record_tier)
    model = load_model(study_directory / "am", backbone, cache=study_directory / "cache")
    model.predict(HIGH_FREQUENCY_TONE, 16_000)
    assert not tiers
    for clip in range(3):
        model.predict(study_directory / "corpus" / "wav" / f"{clip}.wav")
    assert tiers == ["means", "frames"]


def test_encoded_features_reject_out_of_order_reads():
    window = Window("first", 0, 1, make_waveform(900))
    source = features.EncodedFeatures([[WindowFeatures(window, np.zeros((1, 4)), np.empty(0), None, True)]], 1)
    with pytest.raises(LookupError, match="second"):
        source.read_means("second")
