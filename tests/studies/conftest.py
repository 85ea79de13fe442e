from dataclasses import replace

import polars as pl
import pytest

from calmos_cache import open_cache
from calmos_cache.models import attention
from calmos_cache.models.methods import METHODS
from calmos_cache.studies import study
from tests.support import write_synthetic_features


@pytest.fixture
def jobs(monkeypatch):
    """The `Cells` that are run, in order."""
    run_cells, calls = study.run_cells, []

    def record_call(cells, device):
        calls.append(cells)
        return run_cells(cells, device)

    monkeypatch.setattr(study, "run_cells", record_call)
    return calls


@pytest.fixture
def small_models(monkeypatch):
    for name, size in {"FEED_FORWARD_WIDTH": 32, "VIVIT_LAYERS": 1, "VIVIT_WIDTH": 16}.items():
        monkeypatch.setattr(attention, name, size)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(study, "write_report", lambda results: None)


@pytest.fixture
def tasks(monkeypatch, no_report):
    """The `TrainingTask` of each ridge fit, in order."""
    ridge, calls = METHODS["ridge"], []

    def record_call(task, *arguments):
        calls.append(task)
        return ridge.fit(task, *arguments)

    monkeypatch.setitem(METHODS, "ridge", replace(ridge, fit=record_call))
    return calls


@pytest.fixture
def out(cache_directory, tmp_path):
    """The `out` argument. The cache has corpora a, b and c, which share ids and systems but no audio. c is on 0-100."""
    write_synthetic_features(cache_directory, clip_count=450)
    source = open_cache().load_revision("corpus")
    for index, name in enumerate("abc"):
        clips = source.clips[150 * index :][:150].with_columns(id=source.clips["id"][:150], language=pl.lit("en"))
        revision = replace(source, name=name, clips=clips)
        if name == "c":
            revision = replace(revision, clips=clips.with_columns(mos=25 * (pl.col("mos") - 1)), scale=(0.0, 100.0))
        open_cache().load_history(name).save(revision)
    return tmp_path / "out"
