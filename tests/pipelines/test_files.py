"""Every file in pipelines/, with tiny backbones and corpora instead of the real ones."""

import shutil
import tomllib
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache.backbones.checkpoints import SHORT_NAMES
from calmos_cache.cli import main
from calmos_cache.store.feature_sets import list_feature_sets
from tests.support import write_corpus

PIPELINE_DIRECTORY = Path(__file__).parents[2] / "pipelines"
CELL_COUNTS = {
    "cal-mos-screening": 10 * 4 * 4,
    "cal-mos-main": 5 * 5 * 4,
    "cross-corpus-all": 3 + 6 * 2,
    "cross-corpus-english": 3 + 6 * 2,
    "small": 4 * 4,
}


@pytest.mark.parametrize("path", sorted(PIPELINE_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_pipeline_writes_report(path, backbone, small_models, cache_directory, tmp_path):
    content, out = tomllib.loads(path.read_text()), tmp_path / "out"
    corpora = content["corpora"] + content.get("unseen", [])
    for seed, name in enumerate(corpora):
        table = write_corpus(tmp_path / name, 6, system_count=2, seed=seed)
        pl.read_csv(table).with_columns(language=pl.lit("en"), kind=pl.lit("speech")).write_csv(table)
    arguments = ["run", path.stem, "--data", tmp_path, "--out", out, "--epochs", 1, "--drop-frames"]
    for name in set(content["backbones"]) - {"mfcc"}:
        assert name in SHORT_NAMES
        arguments += ["--backbone", f"{name}={shutil.copytree(backbone, tmp_path / name)}"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output

    results, page = pl.read_csv(out / "results.csv"), (out / "report.html").read_text()
    assert len(list(out.glob("models/*"))) == CELL_COUNTS[path.stem]
    assert results.select("trained_on", "case", "backbone", "method").n_unique() == CELL_COUNTS[path.stem]
    assert set(results["corpus"]) - {"overall"} == set(corpora)
    assert not any(feature_set.list_shards("frames") for feature_set in list_feature_sets(cache_directory))
    assert ("The gap between seen and unseen" in page) == ("cal-mos" not in path.stem)
    assert ("Published" in page) == ("published" in content)
    if "published" in content:
        means = pl.read_csv(out / "means.csv")
        assert len(means.drop_nulls("published_srcc")) == 5 * 5 * 2
        row = means.filter(backbone="wavlm-large", method="ws", level="system")
        assert row["published_mse", "published_srcc"].row(0) == (0.077, 0.905)
