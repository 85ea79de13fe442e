"""Every pipeline file gives a Pipeline or a CalmosError."""

import json
import tomllib
from pathlib import Path

import pytest

from calmos_cache import CalmosError
from calmos_cache.pipelines.config import read_pipeline
from tests.mutations import mutate_bytes, mutate_document, run_mutation_trials

ORIGINALS = [path.read_bytes() for path in sorted(Path(__file__).parents[2].glob("pipelines/*.toml"))]
ORIGINALS.append(b"""
corpora = ["a", "b"]
backbones = "mfcc"
methods = "ridge"
where = ["language=en"]
corpus.a = { scale = [0, 100], column = { mos = "OVR" }, split_by = "system" }
study = [{ protocol = "lodo", hold_out = "a", lr = 0.1, seeds = 2, seed = 1, max_layer = 3, epochs = 2 }]
""")


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_toml, value)) + "]"
    if value is None:
        return "1979-05-27"  # TOML has dates, and no null
    return repr(value) if isinstance(value, float) else json.dumps(value)


def mutate_pipeline(originals, generator):
    data = generator.choice(originals)
    document = mutate_document(tomllib.loads(data.decode()), generator)
    if generator.random() < 0.3 or not isinstance(document, dict):
        return mutate_bytes(data, generator)
    return "\n".join(f"{json.dumps(key)} = {format_toml(value)}" for key, value in document.items()).encode()


@pytest.fixture
def load_pipeline(tmp_path):
    def write_and_read(data):
        (tmp_path / "pipeline.toml").write_bytes(data)
        return read_pipeline(tmp_path / "pipeline.toml", {})

    return write_and_read


def test_mutated_pipeline_loads_or_raises_calmos_error(load_pipeline, get_trial_count):
    outcomes = run_mutation_trials(ORIGINALS, mutate_pipeline, load_pipeline, get_trial_count(300, 20_000))
    assert outcomes.keys() == {"accepted", "rejected"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("corpora = " + "[" * 50_000, "too deeply", id="lists"),
        pytest.param("corpora" + ".a" * 100_000 + " = 1", "too deeply", id="dotted-key"),
        pytest.param("seeds = " + "9" * 5000, "64 bits", id="decimal"),
        pytest.param("seeds = 0x" + "f" * 5000, "64 bits", id="hexadecimal"),
        pytest.param("#" * 300_000, "300,000 bytes", id="size"),
        pytest.param("corpora: &a [*a, *a]", "not TOML", id="yaml"),
    ],
)
def test_extreme_file_is_rejected(load_pipeline, text, message):
    with pytest.raises(CalmosError, match=message):
        load_pipeline(text.encode())
