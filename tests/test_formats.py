"""Files of every released format still open. The fixtures are never regenerated."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from calmos_cache import open_cache
from calmos_cache.models.serialization import read_model
from calmos_cache.training.batches import FrameLoader, MeanLoader
from calmos_cache.training.task import calibrate_outputs

FIXTURE_DIRECTORIES = sorted((Path(__file__).parent / "fixtures").glob("format*"))


@pytest.mark.parametrize("directory", FIXTURE_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_cache_and_models_reproduce_expected_values(directory):
    features, expected = open_cache(directory / "cache").features("corpus", "tiny"), np.load(directory / "features.npz")
    np.testing.assert_array_equal(features.clips["mos"], expected["mos"])
    np.testing.assert_array_equal(features.mean, expected["mean"])
    np.testing.assert_array_equal([features.frames(clip_id) for clip_id in features.ids], expected["frames"])

    for clips in pl.read_csv(directory / "predictions.csv").partition_by("method"):
        head, config = read_model(directory / "models" / f"corpus_tiny_{clips['method'][0]}_default_seed0")
        if config.method == "am":
            loader = FrameLoader(features.create_frame_reader(), None, "cpu")
        else:
            loader = MeanLoader(features, range(3) if config.layer is None else [config.layer], "cpu")
        outputs = head(loader.load_batch(np.array([[features.ids.index(clip_id) for clip_id in clips["id"]]])))[
            0
        ].detach()
        scores = calibrate_outputs(outputs.numpy(), config.calibration, config.scale)
        np.testing.assert_allclose(scores, clips["prediction"], atol=1e-3)
