"""Every cell record gives a result or a CalmosError."""

import os
from dataclasses import replace

import pytest

from calmos_cache import CalmosError, probe
from calmos_cache.studies.records import read_records
from tests.mutations import mutate_json, run_mutation_trials
from tests.support import write_synthetic_features

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def results(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, clip_count=60, layer_count=3, has_frames=False)
    return probe("corpus", out=tmp_path / "out", method="ridge")


def test_mutated_record_is_skipped_or_gives_tables(results, get_trial_count, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # it would take most of the time
    (path,) = results.out.glob("cells/*.json")

    def write_tables(data):
        path.write_bytes(data)
        if not (records := read_records(results.out)):
            raise CalmosError("The record was skipped.")
        replace(results, records=records).write_tables()

    outcomes = run_mutation_trials(path.read_bytes(), mutate_json, write_tables, get_trial_count(100, 4000))
    assert outcomes.keys() == {"accepted", "rejected"}
