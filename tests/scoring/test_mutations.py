"""A mutated model directory gives finite scores on its scale, a reason for each missing score, or a CalmosError."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load, save

from calmos_cache import CalmosError, load_model, probe
from calmos_cache.common.digests import compute_digest
from calmos_cache.scoring.inputs import Clip
from tests.mutations import mutate_bytes, mutate_json, run_mutation_trials
from tests.scoring.composites import write_ensemble, write_multi_target
from tests.support import write_synthetic_features

METHODS = ["ridge", "linear", "kernel", "ws", "am"]
CLIPS = [Clip(str(index), None, f"{index:032x}", 16_000) for index in range(2)]
TENSOR_MUTATIONS = [
    lambda x: x.flatten()[:1],
    lambda x: x.flatten()[:0],
    lambda x: x[None],
    lambda x: x[..., None],
    lambda x: torch.stack([x, x]),
    lambda x: x.bfloat16(),
    lambda x: x.double(),
    lambda x: x.long(),
    lambda x: x.bool(),
    lambda x: x * torch.nan,
    lambda x: x + torch.inf,
    lambda x: x * 1e37,
    lambda x: x + 7,
    lambda x: x - 7,
]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mutations")
    write_synthetic_features(directory / "cache", clip_count=75)
    options = {"method": METHODS, "epochs": 1, "precision": "fp32"}
    for record in probe("corpus", cache=directory / "cache", out=directory / "out", **options).records:
        (directory / "out/models" / record.name).rename(directory / record.key.method)
    ensemble = write_ensemble(directory / "ensemble", [directory / "ridge", directory / "kernel"], [0.5, 0.5])
    write_multi_target(directory / "multi", {"SIG": ensemble, "OVRL": directory / "linear"}, "OVRL")
    return directory


def assert_valid_scores(directory, run_directory):
    model = load_model(directory, device="cpu", cache=run_directory / "cache")
    for row in model.score_clips(CLIPS).table.to_dicts():
        for columns, config in model.target_configs.items():
            assert row["problem"] or config.scale[0] <= row[columns.score] <= config.scale[1]


def mutate_tensors(data, generator):
    if generator.random() < 0.2:
        return mutate_bytes(data, generator)
    tensors = load(data)
    name = generator.choice(sorted(tensors))
    tensor = tensors.pop(name)
    if generator.random() < 0.9:
        tensors[name] = generator.choice(TENSOR_MUTATIONS)(tensor).clone()
    return save(tensors)


@pytest.mark.parametrize("name", [*METHODS, "ensemble", "multi"])
def test_mutated_config_is_scored_or_rejected(run_directory, tmp_path, get_trial_count, name):
    path = shutil.copytree(run_directory / name, tmp_path / "model") / "model.json"

    def score_config(data):
        path.write_bytes(data)
        assert_valid_scores(path.parent, run_directory)

    outcomes = run_mutation_trials(path.read_bytes(), mutate_json, score_config, get_trial_count(25, 300))
    assert outcomes["accepted"] and outcomes["rejected"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of numpy, about the non-finite values
@pytest.mark.parametrize("name", METHODS)
def test_mutated_weights_are_scored_or_rejected(run_directory, tmp_path, get_trial_count, name):
    directory = shutil.copytree(run_directory / name, tmp_path / "model")
    config, path = json.loads((directory / "model.json").read_bytes()), directory / "model.safetensors"

    def score_weights(data):
        path.unlink()  # an earlier trial may still map it
        path.write_bytes(data)
        (directory / "model.json").write_text(json.dumps(config | {"weights": compute_digest(data)}))
        assert_valid_scores(directory, run_directory)

    outcomes = run_mutation_trials(path.read_bytes(), mutate_tensors, score_weights, get_trial_count(15, 200))
    assert outcomes["accepted"] and outcomes["rejected"]


@pytest.mark.parametrize("target", ["../../ridge", "..", "", "ABSOLUTE"])
def test_target_name_cannot_leave_the_directory(run_directory, target):
    path = run_directory / "escape" / "model.json"
    (path.parent / "targets").mkdir(parents=True, exist_ok=True)
    target = target.replace("ABSOLUTE", str(run_directory / "ridge"))
    content = json.loads((run_directory / "multi/model.json").read_bytes())
    path.write_text(json.dumps(content | {"targets": [target], "primary_target": target}))
    with pytest.raises(CalmosError, match="A target cannot be called"):
        assert_valid_scores(path.parent, run_directory)


@pytest.mark.parametrize(
    ("member", "link_target", "expected"),
    [
        ("targets/OVRL", "..", "cannot have `targets`"),
        ("targets/SIG/members/0", "..", "cannot have `members`"),
        ("targets/SIG/members/0", "1", "members/0 does not match"),
        ("targets/SIG/members/0", "0", "lacks the file"),
    ],
)
def test_cycle_or_replaced_member_is_rejected(run_directory, tmp_path, member, link_target, expected):
    directory = shutil.copytree(run_directory / "multi", tmp_path / "model")
    shutil.rmtree(directory / member)
    (directory / member).symlink_to(link_target)
    with pytest.raises(CalmosError, match=expected):
        assert_valid_scores(directory, run_directory)


def test_pipe_in_place_of_weights_is_rejected(run_directory, tmp_path):
    path = shutil.copytree(run_directory / "ridge", tmp_path / "model") / "model.safetensors"
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(CalmosError, match=r"lacks the file model\.safetensors"):
        assert_valid_scores(path.parent, run_directory)
