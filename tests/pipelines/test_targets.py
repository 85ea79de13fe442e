import numpy as np
import polars as pl
import pytest

from calmos_cache import extract, finetune, load_model, pipelines, probe
from tests.studies.conftest import no_report

__all__ = ["no_report"]
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def table(label_table, backbone):
    """An extracted table with the targets BAK, which one training clip lacks, and OVRL."""
    reversed_scores = pl.when(pl.int_range(pl.len()) > 0).then(6 - pl.col("OVRL"))
    pl.read_csv(label_table).rename({"mos": "OVRL"}).with_columns(BAK=reversed_scores).write_csv(label_table)
    extract(label_table, backbone, frames="none", target="BAK,OVRL")
    return label_table


def test_saved_members_reproduce_each_targets_predictions(table, backbone, tmp_path):
    results = probe(table, out=tmp_path / "out", method="ridge,kernel", target=["BAK", "OVRL"])
    assert results.results["target"].unique(maintain_order=True).to_list() == ["BAK", "OVRL"]
    for record in results.records:
        model = load_model(tmp_path / "out" / record.model_path, backbone=backbone, precision="fp32")
        scores = model.predict([table.parent / name for name in record.predictions["id"]])
        np.testing.assert_allclose(scores, record.predictions["prediction"], atol=2e-3)


def test_finetune_uses_the_primary_or_the_named_target(table, backbone, tmp_path):
    out, options = tmp_path / "out", {"epochs": 1, "precision": "fp32"}
    start = out / probe("corpus", out=out, method="ll", **options).records[0].model_root
    for target, expected in [(None, ["OVRL"]), ("BAK", ["BAK", "OVRL"])]:
        results = finetune(table, backbone, out=out, start=start, target=target, **options)
        tuned = [record for record in results.records if record.key.method == "ft"]
        assert [record.key.target for record in tuned] == expected
        assert any(f"_ll_default_{expected[0]}_seed0" in note for note in tuned[0].notes)


@pytest.mark.parametrize(("target", "expected_score"), [(None, 4.5), ("BAK", 1.5)])
def test_pipeline_uses_the_primary_or_the_named_target(table, backbone, tmp_path, target, expected_score):
    pipeline = tmp_path / "study.toml"
    pipeline.write_text('corpora = ["corpus"]\nbackbones = ["one"]\nmethods = ["ridge"]\n')
    (record,) = pipelines.run(pipeline, out=tmp_path / "out", backbone={"one": backbone}, target=target).records
    assert (record.key.target, record.predictions["mos"][0]) == (target, expected_score)
