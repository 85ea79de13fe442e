import polars as pl
import pytest

from calmos_cache import CalmosError, open_cache, pipelines
from calmos_cache.studies import study as study_module

PIPELINE = 'corpora = "corpus"\nbackbones = "mfcc"\nmethods = "ridge"\n[corpus.corpus]\n'


def test_corpus_table_selects_targets(tmp_path, label_table, monkeypatch):
    monkeypatch.setattr(study_module, "write_report", lambda results: None)
    pl.read_csv(label_table).with_columns(SIG=pl.col("mos") + 0.25).write_csv(label_table)

    def run_pipeline(setting, out, **options):
        """Return the highest true score among the predictions."""
        (tmp_path / "study.toml").write_text(PIPELINE + setting)
        pipelines.run(tmp_path / "study.toml", out=tmp_path / out, **options)
        return pl.read_csv(tmp_path / out / "predictions.csv")["mos"].max()

    assert run_pipeline('target = ["SIG", "mos"]', "both", data=tmp_path) == 4.5
    assert open_cache().load_revision("corpus").targets == ("SIG", "mos")
    assert run_pipeline('target = "SIG"', "target") == 4.75
    assert run_pipeline('column = { mos = "SIG" }', "column", data=tmp_path) == 4.75
    with pytest.raises(CalmosError, match="not cached with the targets SIG, BAK"):
        run_pipeline('target = "SIG,BAK"', "missing")
