"""The schema of model.json."""

import json
import shutil
from pathlib import Path

import pytest

from calmos_cache import CalmosError, probe
from calmos_cache.models.config import MODEL_FORMAT
from calmos_cache.models.serialization import CONFIG_FILE, read_model

RELEASED_MODEL = Path(__file__).parent.parent / "fixtures/format1/models/corpus_tiny_ws_default_seed0"


def copy_model(directory, changes, source=RELEASED_MODEL):
    path = shutil.copytree(source, directory) / CONFIG_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return directory


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"scale": [1]}, "scale"),
        ({"calibration": "none"}, "calibration"),
        ({"interval": {}}, "coverage"),
        ({"backbones": []}, "backbones"),
        ({"layer": 3}, "layer"),
        ({"layer": -1}, "layer"),
        ({"method": "other"}, "'other'"),
        ({"features_from": {"means": [{"fp64 means": 1}]}}, "fp64"),
        ({"format": "1"}, "str"),
        ({"scale": [5, 1]}, "scale"),
        ({"calibration": [float("nan"), 0]}, "calibration"),
        ({"max_layer": 0}, "layers and widths"),
    ],
)
def test_corrupt_config_gives_one_message(tmp_path, changes, expected):
    with pytest.raises(CalmosError, match=rf"is not a valid model \(.*{expected}"):
        read_model(copy_model(tmp_path / "model", changes))


@pytest.mark.parametrize("frame_dtype", [None, "float8"])
def test_frame_head_requires_frame_dtype(tmp_path, frame_dtype):
    source = RELEASED_MODEL.with_name("corpus_tiny_am_default_seed0")
    with pytest.raises(CalmosError, match=r"is not a valid model \(.*frame_dtype"):
        read_model(copy_model(tmp_path / "model", {"frame_dtype": frame_dtype}, source))


def test_newer_format_requests_upgrade(tmp_path):
    with pytest.raises(CalmosError, match="Upgrade"):
        read_model(copy_model(tmp_path / "model", {"format": MODEL_FORMAT + 1, "scale": None}))


def test_config_round_trips_and_omits_inapplicable_keys(states, tmp_path):
    probe("corpus", out=tmp_path / "out", method="ridge,ll,am", epochs=1)
    optional_keys = {"penalty", "epoch", "frames", "clip_usage", "partition"}
    expected_keys = {"ridge": {"penalty", "clip_usage"}, "ll": {"epoch", "clip_usage"}, "am": {"epoch", "frames"}}
    for method, expected in expected_keys.items():
        (directory,) = tmp_path.glob(f"out/models/*_{method}_*")
        content = json.loads((directory / CONFIG_FILE).read_text())
        assert json.loads(json.dumps(read_model(directory)[1].to_json())) == content
        assert optional_keys.intersection(content) == expected
