"""The stored forms of cell keys and records."""

import json
from dataclasses import asdict

import pytest

from calmos_cache import CalmosError, probe
from calmos_cache.studies.options import StudyOptions
from calmos_cache.studies.records import RECORD_FORMAT
from tests.support import snapshot_directory

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def record_path(out, jobs):
    probe("a", out=out, method="ridge")
    (path,) = out.glob("cells/*.json")
    return path


def test_cell_key_omits_only_unset_optional_fields(record_path):
    key = json.loads(record_path.read_text())["inputs"]
    assert (key["case"], key["start"], key["recipe"]["layer"]) == (None, None, None)
    assert not {"partition", "fold_unit"} & key.keys()
    assert not {"explicit_keys", "paper_initialization", "backbone_dropout"} & key["recipe"].keys()


def test_record_without_format_is_reused(out, jobs, record_path):
    content = json.loads(record_path.read_text())
    assert content.pop("format") == RECORD_FORMAT
    record_path.write_text(json.dumps(content))
    probe("a", out=out, method="ridge")
    assert len(jobs) == 1


def test_record_of_newer_format_is_rejected(out, record_path):
    record_path.write_text(json.dumps({"format": RECORD_FORMAT + 1}))
    before = snapshot_directory(out)
    with pytest.raises(CalmosError, match=f"has format {RECORD_FORMAT + 1}"):
        probe("a", out=out, method="ridge")
    assert snapshot_directory(out) == before


@pytest.mark.parametrize("text", ["", "[]", '{"name": 1}', '{"predictions": {"id": []}}'])
def test_corrupt_record_is_retrained(out, jobs, record_path, text):
    record_path.write_text(text)
    probe("a", out=out, method="ridge")
    assert len(jobs) == 2


def test_probe_defaults_match_study_options():
    assert asdict(StudyOptions()).items() <= probe.__kwdefaults__.items()
