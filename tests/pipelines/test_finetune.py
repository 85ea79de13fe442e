import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from calmos_cache import CalmosError, extract, finetune, load_model, probe
from calmos_cache.cli import main
from calmos_cache.models.methods import METHODS
from calmos_cache.studies import study as study_module
from tests.support import write_corpus

FAST_OPTIONS = {"epochs": 1, "precision": "fp32"}


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(study_module, "write_report", lambda results: None)
    return tmp_path / "out"


def test_finetune_shares_output_directory_with_probes(label_table, backbone, out, jobs):
    extract(label_table, backbone, frames="none")
    probe("corpus", out=out, method="ll", epochs=2)
    finetune(label_table, backbone, out=out, seeds=2, **FAST_OPTIONS)
    finetune(label_table, backbone, out=out, layer=2, **FAST_OPTIONS)  # the last layer, so the same cell
    arguments = ["finetune", label_table, "--backbone", backbone, "--out", out, "--layer", 1, "--epochs", 1]
    result = CliRunner().invoke(main, [*map(str, arguments), "--precision", "fp32"])
    assert "(ll: --recipe default --epochs 2; ft: --recipe default --epochs 1)" in result.output
    assert [list(cells.seeds) for cells in jobs if cells.tuning] == [[0], [1], [0]]
    results = probe("corpus", out=out, method="ll", epochs=2)
    runs = results.predictions["method", "layer", "seed"].unique(maintain_order=True)
    assert runs.rows() == [("ll", 2, 0), ("ft", 1, 0), ("ft", 2, 0), ("ft", 2, 1)]
    assert not (out / "state").exists()


def test_interrupted_cell_resumes_only_matching_state(label_table, backbone, out, monkeypatch):
    state_file_counts = []

    def interrupt_fit(task, seeds, report_progress):
        state_file_counts.append(len(list(task.state_directory.iterdir())))
        (task.state_directory / "saved").touch()
        raise KeyboardInterrupt

    monkeypatch.setitem(METHODS, "ft", replace(METHODS["ft"], fit=interrupt_fit))
    for options in ({}, {"seed": 1}, {"lr": 1e-3}, {}):
        with pytest.raises(KeyboardInterrupt):
            finetune(label_table, backbone, out=out, **options)
    assert state_file_counts == [0, 0, 0, 1]


def test_lodo_reports_each_scale_and_rejects_leaking_start(backbone, small_models, out, tmp_path):
    a, b = (write_corpus(tmp_path / name, seed=seed) for seed, name in enumerate("ab"))
    extract(b, backbone, scale=(0, 10), precision="fp32")
    extract(a, backbone, precision="fp32")
    probe(["a", "b"], out=out, method="transformer", layer=1, **FAST_OPTIONS)
    start = {name: out / f"models/{name}_wav2vec2-stable_transformer_layer1_default_seed0" for name in "ab"}
    options = {"out": out, "head": "transformer", "protocol": "lodo", "hold_out": "a", **FAST_OPTIONS}
    with pytest.raises(CalmosError, match="learned from 8 clips on which pooled-without-a_"):
        finetune([a, b], backbone, start=start["a"], **options)
    record = finetune([a, b], backbone, start=start["b"], **options).groups[2].best_record
    assert (record.key.case, record.layer, record.details.scale) == ("a", 1, (0, 10))
    clips = record.select_clips("a", "test")
    scores = load_model(out / "models" / record.name, precision="fp32").predict([a.parent / id for id in clips["id"]])
    np.testing.assert_allclose(clips["prediction"], 1 + 0.4 * scores, atol=2e-3)


def test_start_without_clip_list_is_checked_against_its_revisions(backbone, cache_directory, out, tmp_path):
    a, b = (write_corpus(tmp_path / name, seed=seed) for seed, name in enumerate("ab"))
    extract(a, backbone, frames="none")
    probe("a", out=tmp_path / "probes", method="ll", epochs=1)
    (start,) = tmp_path.glob("probes/models/*")
    config = json.loads((start / "model.json").read_text())
    del config["clip_usage"]
    (start / "model.json").write_text(json.dumps(config))
    shutil.rmtree(cache_directory)
    with pytest.raises(CalmosError, match="learned from 8 clips"):
        finetune([a, b], backbone, out=out, start=start, protocol="lodo", hold_out="a", **FAST_OPTIONS)
    (record,) = finetune(b, backbone, out=out, start=start, **FAST_OPTIONS).records
    assert any("may have learned the test clips" in note for note in record.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corpora": "corpus"}, "needs the audio"),
        ({"backbone": "mfcc"}, "no weights to fine-tune"),
        ({"layer": 3}, "has the layers 0 to 2"),
        ({"protocol": "lodo"}, "needs two corpora"),
        ({"start": "nowhere"}, "not a model directory"),
    ],
)
def test_finetune_rejects_invalid_input_before_extraction(
    label_table, backbone, cache_directory, out, options, message
):
    with pytest.raises(CalmosError, match=message):
        finetune(**{"corpora": label_table, "backbone": backbone, **options}, out=out)
    assert not cache_directory.exists()


def test_finetune_rejects_backbone_without_packed_encoder(label_table, get_backbone_directory, cache_directory, out):
    with pytest.raises(CalmosError, match="which fine-tuning needs"):
        finetune(label_table, get_backbone_directory("unispeech"), out=out)
    assert not cache_directory.exists()


def test_finetune_reads_corpus_once(backbone, out, tmp_path, caplog):
    caplog.set_level("INFO", "calmos_cache")
    finetune(write_corpus(tmp_path / "unsplit", has_split=False).parent, backbone, out=out, **FAST_OPTIONS)
    assert (caplog.text.count("labels from"), caplog.text.count("has no split")) == (1, 1)


def test_probe_error_suggests_working_extract_command(label_table, backbone, small_models, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(backbone, "PATH/TO/tiny")
    extract(label_table, "PATH/TO/tiny", frames="none")

    def run_suggested_command(message, **options):
        with pytest.raises(CalmosError, match=message) as error:
            probe(label_table, out=out, **options, **FAST_OPTIONS)
        command = str(error.value).partition("\n  calmos-cache ")[2]
        assert CliRunner().invoke(main, command).exit_code == 0
        probe(label_table, out=out, **options, **FAST_OPTIONS)
        return command

    assert run_suggested_command("lacks frames", method="transformer", layer=1).endswith(
        "--frames all --frame-layers 1"
    )
    assert "--backbone mfcc" in run_suggested_command("vivit works only on mfcc", method="vivit")
    shutil.rmtree("cache")
    shutil.rmtree(out)
    extract(label_table, "PATH/TO/tiny,mfcc", frames=3)
    run_suggested_command("vivit needs every frame", method="vivit")
    results = probe(label_table, "tiny,mfcc", out=out, method="transformer,vivit,kernel", **FAST_OPTIONS)
    assert [entry.title for entry in results.groups[0].entries] == ["mfcc vivit", "tiny kernel", "tiny transformer"]
    assert any(note.startswith("transformer on tiny read only the 3 frames") for note in results.groups[0].notes)
    assert set(probe(label_table, out=tmp_path / "default", method="kernel").results["backbone"]) == {"tiny"}
    for options, message in [({"method": "ft"}, "Run finetune"), ({"method": "vivit", "backbone": "tiny"}, "Add that")]:
        with pytest.raises(CalmosError, match=message):
            probe(label_table, out=out, **options)
