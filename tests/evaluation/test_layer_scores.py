import numpy as np
import polars as pl

from calmos_cache.evaluation.results import OVERALL, score_layers, score_predictions


def test_each_layer_scores_as_its_own_table_with_pooled_scales():
    random, indices = np.random.default_rng(0), np.arange(48)
    scale_highs = np.where(indices < 24, 5.0, 100.0)
    mos, *scores = scale_highs * random.uniform(0.2, 1, (4, len(indices)))
    clips = pl.DataFrame({"id": indices, "system": indices % 3, "corpus": indices // 24}).cast(pl.String)
    clips = clips.with_columns(
        split=np.where(indices % 2, "val", "test"),
        unit=pl.lit(None, pl.String),
        seen=True,
        scale_low=1.0,
        scale_high=scale_highs,
        mos=mos,
        prediction=scores[0],
        constant_prediction=3.0,
        **{"prediction:1": scores[1], "prediction:2": scores[2]},
    )
    expected = [
        (layer, scored.result)
        for layer in (1, 2)
        for scored in score_predictions(clips.with_columns(prediction=scores[layer])).values()
    ]
    assert {row.corpus for _, row in expected} == {"0", "1", OVERALL}
    assert [(layer, scored.result) for layer, scored in score_layers(clips, [1, 2])] == expected
