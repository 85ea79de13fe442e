import json
import resource
import shutil

import huggingface_hub
import numpy as np
import pytest

from calmos_cache import CalmosError, extract, finetune, load_model
from calmos_cache.studies import cells
from tests.scoring.support import BF16_TOLERANCE, HIGH_FREQUENCY_TONE, assert_scores_match
from tests.support import make_waveform, snapshot_directory


def test_model_rejects_other_weights_corruption_and_invalid_audio(
    study_directory, backbone, get_backbone_directory, tmp_path
):
    directory = shutil.copytree(study_directory / "ridge", tmp_path / "model")
    for cache in (None, study_directory / "cache"):
        with pytest.raises(CalmosError, match="takes no other weights"):
            load_model(directory, get_backbone_directory("hubert-stable"), cache=cache)
    with pytest.raises(CalmosError, match="Pass their directory as --backbone"):
        load_model(directory)
    model = load_model(directory, backbone)
    for clip, rate, message in [
        (make_waveform(900), None, "sample_rate"),
        (make_waveform(9), 16_000, "lasts 0 ms"),
        (np.zeros((3, 900), np.float32), 16_000, "samples, channels"),
        (directory / "model.json", None, "decoded"),
    ]:
        with pytest.raises(CalmosError, match=message):
            model.predict(clip, rate)
    model.head.offset.fill_(np.inf)  # clipping would turn this into the highest score
    with pytest.raises(CalmosError, match="not finite"):
        model.predict(make_waveform(900), 16_000)
    (directory / "model.safetensors").write_bytes((directory / "model.safetensors").read_bytes()[:-1] + b"\x01")
    with pytest.raises(CalmosError, match="not a valid model"):
        load_model(directory, backbone)


def test_load_model_distinguishes_hub_ids_from_mistyped_paths(study_directory, backbone, monkeypatch):
    requests = []

    def download_snapshot(hub_id, revision, allow_patterns):
        requests.append((hub_id, revision))
        if hub_id != "team/mos":
            raise FileNotFoundError(hub_id)
        assert all(pattern.endswith((".json", ".safetensors")) for pattern in allow_patterns)
        return study_directory / "ridge"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.chdir(study_directory)
    assert load_model("team/mos@v2", backbone).config.method == "ridge"
    messages = {
        "team/none": "team/none is not a local directory. Cannot download",
        "out/none": "not a model directory",
        "out": "_ridge_",
    }
    for name, message in messages.items():
        with pytest.raises(CalmosError, match=message):
            load_model(name, backbone)
    assert requests == [("team/mos", "v2"), ("team/none", None)]


@pytest.mark.parametrize(("head", "layer"), [("mean", 1), ("transformer", None)])
def test_fine_tuned_model_is_relocatable_and_bypasses_cache(
    label_table, backbone, tmp_path, encoded_digests, head, layer
):
    options = {"head": head, "layer": layer, "epochs": 1, "lr": 1e-3, "precision": "fp32"}
    (record,) = finetune(label_table, backbone, out=tmp_path / "out", **options).records
    directory = (tmp_path / "out" / "models" / record.name).rename(tmp_path / "moved")
    assert not any(
        str(backbone.parent.parent).encode() in content for content in snapshot_directory(directory).values()
    )
    extract(label_table, [backbone, directory / "backbone"], precision="fp32")
    for backbone_path in (None, backbone):
        model = load_model(directory, backbone_path)
        assert_scores_match(model, record, label_table.parent)
    assert len(encoded_digests) == 2 * len(record.predictions)
    scores = model.score([label_table.parent / "wav" / "4.wav", HIGH_FREQUENCY_TONE], 16_000)
    assert scores["unfamiliar"].to_list() == [False, True]
    shutil.copy(backbone / "model.safetensors", directory / "backbone")
    with pytest.raises(CalmosError, match="takes no other weights"):
        load_model(directory)
    (directory / "backbone" / "model.safetensors").rename(directory / "backbone" / "pytorch_model.bin")
    with pytest.raises(CalmosError, match=r"lacks backbone/model\.safetensors"):
        load_model(directory)


def test_failed_save_is_reported_and_cleaned_up(label_table, backbone, tmp_path, monkeypatch):
    save_model, limits = cells.save_model, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_with_size_limit(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            save_model(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(cells, "save_model", save_with_size_limit)
        with pytest.raises(CalmosError, match="Cannot write in"):
            finetune(label_table, backbone, out=tmp_path / "out", epochs=1)
    (directory,) = (tmp_path / "out" / "models").iterdir()
    temporary_path = directory / "backbone" / ".tmpAb12Cd"  # as safetensors leaves when it is killed
    temporary_path.write_bytes(b"partial")
    (record,) = finetune(label_table, backbone, out=tmp_path / "out", epochs=1).records
    assert not temporary_path.exists()
    assert_scores_match(load_model(directory), record, label_table.parent, BF16_TOLERANCE)


def test_model_directory_has_card_and_no_absolute_path(study_directory):
    files = snapshot_directory(study_directory / "ridge")
    assert sorted(map(str, files)) == ["README.md", "model.json", "model.safetensors"]
    assert not any(str(study_directory.parent).encode() in content for content in files.values())
    card = (study_directory / "ridge" / "README.md").read_text()
    config = json.loads((study_directory / "ridge" / "model.json").read_text())
    (test_row,) = (row for row in config["metrics"] if (row["split"], row["level"]) == ("test", "utterance"))
    for text in ["**Corpus:** corpus", "1 to 5", "wav2vec2-stable", f"| 12 | {test_row['mse']:.3f} |", "90% of clips"]:
        assert text in card
