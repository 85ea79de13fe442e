import shutil

import pytest

from calmos_cache import extract, probe
from calmos_cache.scoring import features
from tests.support import write_corpus


@pytest.fixture(scope="session")
def study_directory(tmp_path_factory, get_backbone_directory):
    """Ridge and A+M on 60 clips, with a float32 cache that is not the default one."""
    directory = tmp_path_factory.mktemp("study")
    extract(
        write_corpus(directory / "corpus", 60),
        get_backbone_directory("wav2vec2-stable"),
        cache=directory / "cache",
        precision="fp32",
    )
    recipe = {"epochs": 10, "lr": 0.01, "batch_size": 12, "select": "mse", "precision": "fp32"}
    results = probe("corpus", cache=directory / "cache", out=directory / "out", method="ridge,am", **recipe)
    for record in results.records:
        shutil.copytree(directory / "out" / "models" / record.name, directory / record.key.method)
        record.predictions.write_parquet(directory / f"{record.key.method}.parquet")
    return directory


@pytest.fixture
def encoded_digests(monkeypatch):
    """The digests of the clips that reach an encoder."""
    digests, encode_recordings = [], features.encode_recordings

    def record_digests(encoder, recordings, *arguments):
        digests.extend(recording.digest for recording in recordings)
        return encode_recordings(encoder, recordings, *arguments)

    monkeypatch.setattr(features, "encode_recordings", record_digests)
    return digests
