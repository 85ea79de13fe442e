import numpy as np
from click.testing import CliRunner

from calmos_cache.cli import main

HIGH_FREQUENCY_TONE = 0.5 * np.sin(2 * np.pi * 7000 * np.arange(5000) / 16_000)
BF16_TOLERANCE = 0.1  # rounding errors barely cancel at width 32; real backbones stay within 0.02


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assert_scores_match(model, record, directory, tolerance=2e-3):
    scores = model.predict([directory / id for id in record.predictions["id"]])
    np.testing.assert_allclose(scores, record.predictions["prediction"], atol=tolerance, err_msg=record.name)
