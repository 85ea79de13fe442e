import json
import re
import shutil
from types import SimpleNamespace

import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache import CalmosError, extract, open_cache, pipelines, probe, relabel
from calmos_cache.cli import main
from calmos_cache.extraction import run as extraction_run
from calmos_cache.pipelines.config import read_pipeline
from calmos_cache.pipelines.manifest import ShardManifest
from calmos_cache.store.feature_sets import list_feature_sets
from calmos_cache.studies import study as study_module
from tests.support import make_waveform, snapshot_directory, write_audio, write_corpus

BASE_TOML = 'corpora = ["a", "b"]\nbackbones = ["one", "two"]\nmethods = ["ll", "am"]\nepochs = 1\nprecision = "fp32"\n'


@pytest.fixture
def run_pipeline(tmp_path, get_backbone_directory, monkeypatch):
    """A function that runs BASE_TOML, or another text, on two tiny corpora and two tiny backbones."""
    monkeypatch.setattr(study_module, "write_report", lambda results: None)
    monkeypatch.setenv("CALMOS_DATA_DIR", str(tmp_path / "data"))
    for seed, name in enumerate("ab"):
        write_corpus(tmp_path / "data" / name, seed=seed)
    directories = {"one": get_backbone_directory("wav2vec2-stable"), "two": get_backbone_directory("hubert-group")}

    def run_text(text=BASE_TOML, action=pipelines.run, **options):
        (tmp_path / "study.toml").write_text(text)
        weights = {name: directory for name, directory in directories.items() if name in text}
        return action(tmp_path / "study.toml", out=tmp_path / "out", backbone=weights, **options)

    return run_text


@pytest.fixture
def encoded_counts(monkeypatch):
    """The number of clips that each extraction encodes."""
    counts, run_plan = [], extraction_run.run_plan

    def count_and_run(plan, workers):
        counts.append(len(plan.job.recordings))
        return run_plan(plan, workers)

    monkeypatch.setattr(extraction_run, "run_plan", count_and_run)
    return counts


def count_clips_with_frames(root):
    return {
        feature_set.name: len({clip for shard in feature_set.list_shards("frames") for clip in shard.clips})
        for feature_set in list_feature_sets(root)
    }


def test_pipeline_matches_separate_commands(run_pipeline, cache_directory, tmp_path, encoded_counts, jobs):
    text = BASE_TOML.replace('"am"', '"kernel"') + 'protocol = "pooled"\nseeds = 2\n'
    results = run_pipeline(text)
    assert encoded_counts == [24, 24]
    assert not any(count_clips_with_frames(cache_directory).values())
    expected = probe(
        ["a", "b"],
        out=tmp_path / "expected",
        method="ll,kernel",
        protocol="pooled",
        seeds=2,
        epochs=1,
        precision="fp32",
    )
    assert results.results.equals(expected.results)
    assert results.results["backbone"].n_unique() == 3

    jobs.clear()
    shutil.rmtree(tmp_path / "data")
    (tmp_path / "data").mkdir()  # only the cache remains
    assert run_pipeline(text).results.equals(expected.results)
    assert (jobs, encoded_counts) == ([], [24, 24])
    with pytest.raises(CalmosError, match=r"need the audio of a, b\. Pass --corpus"):
        run_pipeline()


def test_drop_frames_runs_per_backbone_and_resume_extracts_nothing(
    run_pipeline, cache_directory, encoded_counts, jobs, monkeypatch
):
    run_cells, frame_counts = study_module.run_cells, []

    def interrupt_last_job(cells, device):
        frame_counts.append(count_clips_with_frames(cache_directory))
        if len(frame_counts) == 8:
            raise KeyboardInterrupt
        return run_cells(cells, device)

    monkeypatch.setattr(study_module, "run_cells", interrupt_last_job)
    with pytest.raises(KeyboardInterrupt):
        run_pipeline(drop_frames=True)
    assert frame_counts[-1] == {"wav2vec2-stable": 0, "hubert-group": 24}
    assert [step.unfinished_count for step in run_pipeline(action=pipelines.preview).steps] == [0, 1]
    for _ in range(2):
        results = run_pipeline(drop_frames=True)
    assert (len(jobs), len(results.records), encoded_counts) == (8, 8, [24, 24])
    assert not any(count_clips_with_frames(cache_directory).values())
    assert len(probe(["a", "b"], out=results.out, method="am", epochs=1, precision="fp32").records) == 8
    assert not (results.out / "superseded").exists()


def test_drop_frames_removes_only_pipeline_shards_after_kill(
    run_pipeline, cache_directory, tmp_path, backbone, monkeypatch
):
    text = BASE_TOML.replace(', "two"', "").replace('"b"', '"b", "c"')
    write_corpus(tmp_path / "data" / "c", seed=2)
    extract(tmp_path / "data" / "a", backbone, precision="fp32")
    extract(tmp_path / "data" / "b", backbone, precision="fp32", frames=2)
    before, update_file = snapshot_directory(cache_directory), ShardManifest._update_file

    def interrupt_final_update(manifest, pending):
        if not pending:
            raise KeyboardInterrupt
        update_file(manifest, pending)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardManifest, "_update_file", interrupt_final_update)
        run_pipeline(text)
    assert count_clips_with_frames(cache_directory) == {"wav2vec2-stable": 36}
    run_pipeline(text, drop_frames=True)
    assert count_clips_with_frames(cache_directory) == {"wav2vec2-stable": 24}
    after = snapshot_directory(cache_directory)
    assert before.items() <= after.items()
    assert not [path for path in after.keys() - before.keys() if "frames" in path.parts]


def test_manifest_checks_format_version(run_pipeline, cache_directory, tmp_path):
    text = BASE_TOML.replace(', "two"', "").replace(', "b"', "")
    run_pipeline(text)
    (path,) = tmp_path.glob("out/extracted/*.json")
    content = json.loads(path.read_text())
    assert content.pop("format") == 1
    for invalid_text, message in [(json.dumps(content | {"format": 2}), "has format 2"), ("{", "Cannot read")]:
        path.write_text(invalid_text)
        with pytest.raises(CalmosError, match=message):
            run_pipeline(text, drop_frames=True)
    path.write_text(json.dumps(content))
    run_pipeline(text, drop_frames=True)
    assert not any(count_clips_with_frames(cache_directory).values())


def test_requesting_more_frames_reruns_cells(run_pipeline, encoded_counts):
    text = BASE_TOML.replace(', "two"', "").replace(', "b"', "")
    assert "read only the 4 frames" in " ".join(run_pipeline(text + "frames = 4", drop_frames=True).groups[0].notes)
    assert "saw the" not in " ".join(run_pipeline(text, drop_frames=True).groups[0].notes)
    assert encoded_counts == [12, 12]


@pytest.mark.parametrize("lossy_options", [{"precision": "bf16"}, {"precision": "fp32", "frame_dtype": "int8"}])
@pytest.mark.usefixtures("bfloat16_cpu")
def test_pipeline_ignores_cached_frames_of_lower_precision(run_pipeline, tmp_path, backbone, lossy_options):
    extract(tmp_path / "data" / "a", backbone, **lossy_options)
    text = BASE_TOML.replace(', "two"', "").replace(', "b"', "").replace('"ll", ', "") + "frames = 4"
    (record,) = run_pipeline(text).records
    assert record.description["features_from"] == {"frames": ["fp32"], "sampled": 4, "dtype": "float16"}
    assert not run_pipeline(text, action=pipelines.preview).steps[0].unfinished_count


def test_finished_cell_is_not_rerun_on_sampled_frames(run_pipeline, small_models, jobs):
    text = BASE_TOML.replace(', "two"', "").replace(', "b"', "") + "frames = 4"
    run_pipeline(text.replace('"ll", "am"', '"transformer"'), drop_frames=True)
    results = run_pipeline(text.replace('"ll"', '"transformer"'), drop_frames=True)
    assert [cells.method for cells in jobs] == ["transformer", "am"]
    assert [record.details.features_from.sampled for record in results.records] == [4, None]


def test_pipeline_ignores_label_edits_during_run(run_pipeline, tmp_path, monkeypatch):
    run_cells, table = study_module.run_cells, tmp_path / "data/a/labels.csv"
    edited = pl.read_csv(table).with_columns(mos=6 - pl.col("mos"))
    monkeypatch.setattr(study_module, "run_cells", lambda *job: edited.write_csv(table) or run_cells(*job))
    results = run_pipeline(BASE_TOML.replace('"ll", "am"', '"ridge"').replace(', "b"', ""))
    assert results.results["backbone"].n_unique() == 2


def test_pipeline_stores_frames_of_required_layer_only(run_pipeline, small_models):
    run_pipeline(BASE_TOML.replace(', "two"', "").replace('"am"', '"transformer"') + "layer = 1")
    assert open_cache().features("a", "wav2vec2-stable").frame_layers == (1,)


def test_edited_labels_require_relabel_and_encode_nothing(run_pipeline, tmp_path, encoded_counts):
    text, table = BASE_TOML.replace(', "two"', "").replace('"ll", "am"', '"ridge"'), tmp_path / "data/b/labels.csv"
    before = run_pipeline(text).predictions.filter(corpus="b")
    pl.read_csv(table).with_columns(mos=6 - pl.col("mos")).write_csv(table)
    with pytest.raises(CalmosError, match=r"calmos-cache relabel .*data/b --name b"):
        run_pipeline(text)
    relabel(table)
    assert run_pipeline(text).predictions.filter(corpus="b")["mos"].equals(6 - before["mos"])
    assert open_cache().load_revision("b").clips["mos"][0] == 1.5
    assert encoded_counts == [24]


def test_dry_run_writes_nothing_and_estimates_disk_usage(
    run_pipeline, cache_directory, tmp_path, backbone, monkeypatch
):
    default_preview, drop_frames_preview = (
        run_pipeline(action=pipelines.preview, drop_frames=drop) for drop in (False, True)
    )
    assert [(step.unfinished_count, step.cell_count, step.clip_count) for step in default_preview.steps] == [
        (4, 4, 24)
    ] * 2
    assert default_preview.needed_bytes - drop_frames_preview.needed_bytes == default_preview.steps[0].frame_bytes
    arguments = ["run", tmp_path / "study.toml", "--out", tmp_path / "out", "--dry-run"]
    weights = ["--backbone", f"one={backbone}", "--backbone", f"two={shutil.copytree(backbone, tmp_path / 'copy')}"]
    assert re.search(r"copy +ll,am +4 of 4 +24 ", CliRunner().invoke(main, list(map(str, arguments + weights))).output)
    with monkeypatch.context() as patch, pytest.raises(CalmosError, match="--drop-frames stores"):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=drop_frames_preview.needed_bytes))
        run_pipeline()
    assert not cache_directory.exists()
    assert not (tmp_path / "out").exists()

    run_pipeline()
    stored_bytes = 0
    for features in (open_cache().features(name, step.backbone) for name in "ab" for step in default_preview.steps):
        stored_bytes += features.mean.nbytes + sum(features.frames(id).nbytes for id in features.ids)
    assert stored_bytes <= default_preview.needed_bytes < 1.1 * stored_bytes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (BASE_TOML.replace('"b"', '"b", "x", "y"'), {}, "needs x, y. Pass --corpus"),
        (BASE_TOML, {"corpus": {"c": "."}}, "--corpus's name cannot be 'c'"),
        (BASE_TOML + 'where = "language=en"', {}, "whose language is unknown"),
        (BASE_TOML + "[corpus.b]\nscale = [2, 10]", {}, "the score 1.5 is outside"),
    ],
)
def test_pipeline_rejects_invalid_input_before_extraction(run_pipeline, cache_directory, text, options, message):
    with pytest.raises(CalmosError, match=message):
        run_pipeline(text, **options)
    assert not cache_directory.exists()


def test_pipeline_rejects_untunable_backbone_and_short_clip_early(
    run_pipeline, cache_directory, tmp_path, get_backbone_directory
):
    text = BASE_TOML.replace('"two"', repr(str(get_backbone_directory("unispeech")))).replace('"am"', '"ft"')
    with pytest.raises(CalmosError, match="which fine-tuning needs"):
        run_pipeline(text)
    write_audio(tmp_path / "data/a/wav/0.wav", make_waveform(100))
    with pytest.raises(CalmosError, match=r"(?s)1 clip cannot be used.*a/wav/0\.wav"):
        run_pipeline()
    assert not cache_directory.exists()
    notes = run_pipeline(BASE_TOML.replace('"ll", "am"', '"ridge"'), skip_missing=True).groups[0].notes
    assert "Left out for lack of usable audio: 1 clip." in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE_TOML + "batch-size = 4", "no key 'batch-size'. The nearest is batch_size,"),
        (BASE_TOML.replace("backbones", "Backbone"), "The nearest is backbones,"),
        (BASE_TOML + "[[study]]\nprotocl = 'lodo'", r"'protocl' in a \[\[study\]\]. The nearest is protocol,"),
        (BASE_TOML + "[corpus.a]\nseeds = 2", "Move it above"),
        (BASE_TOML + "[corpus.x]", "cannot be 'x'. Choose from a, b"),
        (BASE_TOML + "seeds = true", "seeds cannot be True. Expected an integer"),
        (BASE_TOML + "lr = '1e-4'", "without quotes"),
        (BASE_TOML + "lr = 0,001", "line 6"),
        (BASE_TOML + "lr = -1", "lr cannot be -1"),
        (BASE_TOML + "recipe = “paper”", "line 6"),
        (BASE_TOML + "protocol = 'lodo'\nhold_out = 'c'", "hold_out cannot be 'c'"),
        (BASE_TOML + "[[study]]\n[[study]]\nepochs = 2", "Two studies run ll"),
        (BASE_TOML.replace('"b"', '"data/b"'), "pass its path with --corpus"),
        (BASE_TOML.replace('"am"', '"best"'), "method cannot be 'best'"),
        (BASE_TOML.replace('"am"', '"vivit"'), "Add mfcc"),
        (BASE_TOML + "[published]\nsource = 'x'\nmeans.one.LL = [1, 1, 1, 1]", "cannot be 'LL'"),
        (BASE_TOML + "frames = 0", 'frames cannot be 0. Expected "all" or a positive integer'),
        (BASE_TOML + "[corpus.a]\nscale = [1]", r"scale in \[corpus.a\] cannot be \[1\]. Expected the lowest"),
        (BASE_TOML + "[published]\nsource = 'x'", r"means in \[published\] is missing"),
        ("", "key corpora is missing"),
    ],
)
def test_read_pipeline_reports_file_and_error(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text, encoding="utf-8")
    with pytest.raises(CalmosError, match=rf"p\.toml.*{message}"):
        read_pipeline(tmp_path / "p.toml", {})


def test_read_pipeline_prefers_file_and_lists_shipped_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "bvcc" in read_pipeline("small", {}).corpora
    (tmp_path / "small").write_text(BASE_TOML)
    assert read_pipeline("small", {}).corpora == ["a", "b"]
    with pytest.raises(CalmosError, match=r"mine/small\.toml is not a file.*cal-mos-main, .*small"):
        read_pipeline("mine/small.toml", {})


def test_read_pipeline_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "p.toml").write_text(BASE_TOML)
    (tmp_path / "w.toml").write_text(BASE_TOML.replace('["a", "b"]', '"a, b"'), encoding="utf-8-sig", newline="\r\n")
    assert read_pipeline(tmp_path / "w.toml", {}) == read_pipeline(tmp_path / "p.toml", {})


def test_max_layer_applies_to_each_backbone_and_to_summed_kernels(run_pipeline):
    text = 'corpora = ["a"]\nbackbones = ["one", "two"]\nmethods = ["linear", "kernel"]\nmax_layer = 1\n'
    records = run_pipeline(text).records
    assert [record.key.max_layer for record in records] == [1] * 5
