"""Folds never divide a unit, held-out clips are held out, and cells have distinct names."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import soundfile
from scipy.signal import resample_poly

from calmos_cache import CalmosError, extract, finetune, open_cache, probe
from calmos_cache.store.feature_sets import find_feature_set
from calmos_cache.studies.duplicates import _find_pairs, find_near_duplicates
from tests.studies.support import ROW_INDEX, get_digests, relabel_corpus
from tests.support import write_corpus, write_synthetic_features

pytestmark = pytest.mark.usefixtures("no_report")


def get_column(task, rows, column):
    return set(task.features[0].clips[column].gather(rows))


def set_split_by(name, split_by):
    history = open_cache().load_history(name)
    history.save(replace(history.get_current(), split_by=split_by, replaces=history.known_ids))


def mark_as_tuned(root, corpus, splits=("train", "val"), backbone="synthetic"):
    clips = open_cache().load_revision(corpus).clips.filter(pl.col("split").is_in(splits))
    validation_digests = frozenset(clips.filter(split="val")["digest"])
    feature_set = find_feature_set(root, backbone)
    replace(
        feature_set, training_clip_digests=frozenset(clips["digest"]), validation_clip_digests=validation_digests
    ).write_description()
    return set(clips["digest"])


@pytest.mark.parametrize(
    ("split_by", "columns", "unit_column", "expected_note"),
    [
        ("sentence", {"group": (ROW_INDEX // 10).cast(pl.String)}, "group", "on a new sentence"),
        ("clip", {"system": (ROW_INDEX // 5).cast(pl.String)}, "system", "performance on new systems"),
        (
            "given",
            {"system": pl.col("split") + (ROW_INDEX % 2).cast(pl.String)},
            "system",
            "performance on new systems",
        ),
        (
            "clip",
            {"system": (ROW_INDEX // 5).cast(pl.String), "group": "digest"},
            "digest",
            "nothing about new systems",
        ),
        ("given", {}, "digest", "nothing about new systems"),
    ],
)
def test_folds_do_not_divide_units(out, tasks, split_by, columns, unit_column, expected_note):
    relabel_corpus("a", **columns)
    set_split_by("a", split_by)
    results = probe("a", out=out, method="ridge", folds=4)
    for task in tasks[:4]:
        train, val, test = (get_column(task, rows, unit_column) for rows in (task.train, task.val, task.test))
        assert len(train | val | test) == len(train) + len(val) + len(test)
        if unit_column == "digest":
            assert get_column(task, task.train, "system") & get_column(task, task.test, "system")
    assert sorted(np.concatenate([task.test for task in tasks])) == list(range(150))
    assert any(expected_note in note for note in results.groups[0].notes)


def test_folds_keep_the_segments_of_a_file_together(out, tasks):
    relabel_corpus("a", id=pl.format("{}.wav#{}-{}", ROW_INDEX // 5, ROW_INDEX % 5, ROW_INDEX % 5 + 1))
    probe("a", out=out, method="ridge", folds=3)
    for task in tasks[:3]:
        assert set(task.test // 5).isdisjoint(task.train // 5)


def test_folds_reject_a_revision_without_its_groups(out):
    set_split_by("a", "sentence")
    with pytest.raises(CalmosError, match=r"no sentence for 150 clips.*relabel"):
        probe("a", out=out, method="ridge", folds=4)


def test_folds_validate_on_a_system_that_is_not_a_copy_of_the_test_system(out, tasks):
    set_split_by("a", "system")
    relabel_corpus("a", system=(ROW_INDEX % 5).cast(pl.String))
    probe("a", out=out, method="ridge", folds=5)
    (test_system,), (validation_system,) = (
        get_column(tasks[0], rows, "system") for rows in (tasks[0].test, tasks[0].val)
    )
    source_digests = pl.col("digest").shift(int(validation_system) - int(test_system))
    relabel_corpus("a", digest=pl.when(system=validation_system).then(source_digests).otherwise("digest"))
    tasks.clear()
    probe("a", out=out, method="ridge", folds=5)
    for task in tasks[:5]:
        assert len(task.val) == len(task.test) == 30
        assert set(get_digests(task, task.test)).isdisjoint(get_digests(task, np.concatenate([task.train, task.val])))


@pytest.mark.parametrize(
    ("corpora", "options", "expected_test_count"),
    [
        ("a", {}, 30),
        ("a", {"folds": 3}, 30),
        ("b", {"unseen": "a"}, 60),
        ("ab", {"protocol": "pooled"}, 60),
        ("ab", {"protocol": "lodo", "hold_out": "a"}, 120),
    ],
)
def test_tuning_clips_are_never_tested(cache_directory, out, tasks, corpora, options, expected_test_count):
    finetuning_digests = mark_as_tuned(cache_directory, "a")
    trained_digests = set(open_cache().load_revision("a").clips.filter(split="train")["digest"])
    probe(list(corpora), out=out, method="ridge", **options)
    assert sum(len(task.test) for task in tasks) == expected_test_count
    for task in tasks:
        assert finetuning_digests.isdisjoint(get_digests(task, task.test))
        assert trained_digests.isdisjoint(get_digests(task, task.val))


def test_tuning_clips_are_excluded_from_another_split(cache_directory, out, tasks):
    finetuning_digests = mark_as_tuned(cache_directory, "a", ["train"])
    relabel_corpus("a", split=pl.col("split").shift(5, fill_value="train"))
    results = probe("a", out=out, method="ridge")
    (task,) = tasks
    assert (len(task.val), len(task.test)) == (20, 20)
    assert finetuning_digests.isdisjoint(get_digests(task, task.held_out_rows))
    assert any("fine-tuned on 20 clips" in note for note in results.groups[0].notes)


@pytest.mark.parametrize("options", [{}, {"folds": 3}])
def test_backbone_tuned_on_every_clip_is_rejected_or_skipped(cache_directory, out, options):
    write_synthetic_features(cache_directory, "pretrained", clip_count=450, seed=1)
    mark_as_tuned(cache_directory, "a", ["train", "val", "test"])
    with pytest.raises(CalmosError, match=r"synthetic was (not )?fine-tuned on"):
        probe("a", "synthetic", out=out, method="ridge", **options)
    assert set(probe("a", out=out, method="kernel", **options).results["backbone"]) == {"pretrained"}


def test_tuned_backbone_without_clip_usage_gets_a_note(cache_directory, out):
    write_synthetic_features(cache_directory, "backbone", clip_count=450, seed=1)
    results = probe("a", "backbone", out=out, method="ridge")
    assert any("so they may be scored as held out." in note for note in results.groups[0].notes)


def test_finetuned_backbone_is_tested_only_on_new_clips(backbone, tmp_path):
    table = write_corpus(tmp_path / "corpus", 40)
    expected_ids = set(pl.read_csv(table).filter(split="test")["path"])
    finetune(table, backbone, out=tmp_path / "tuned", epochs=1)
    (tuned_backbone,) = tmp_path.glob("tuned/models/*/backbone")
    extract(table, tuned_backbone, frames="none")
    probed = probe("corpus", tuned_backbone, out=tmp_path / "probed", method="ridge", folds=3)
    retuned = finetune(table, tuned_backbone, out=tmp_path / "retuned", epochs=1, folds=3)
    assert set(probed.predictions["id"]) == set(retuned.predictions["id"]) == expected_ids


def test_cell_key_changes_only_with_the_partition(cache_directory, out, jobs):
    probe("a", out=out, method="ridge", unseen="b")
    mark_as_tuned(cache_directory, "a")
    probe("a", out=out, method="ridge", unseen="b")
    assert len(jobs) == 1
    mark_as_tuned(cache_directory, "b", ["train"])
    assert probe("a", out=out, method="ridge", unseen="b").predictions.filter(corpus="b").height == 60
    assert len(jobs) == 2


def synthesize_sentence(seed):
    """One second of harmonics with a moving pitch and a random envelope, over a noise floor."""
    random, time = np.random.default_rng(seed), np.arange(16_000) / 16_000
    phase = 2 * np.pi * np.cumsum(random.uniform(90, 220) * (1 + 0.2 * np.sin(5 * time))) / 16_000
    harmonics = sum(random.uniform(0.1, 1) / order * np.sin(order * phase) for order in range(1, 25))
    return 0.1 * harmonics * (1.1 + np.sin(random.uniform(10, 30) * time)) + random.normal(0, 0.002, len(time))


@pytest.mark.parametrize("backbone_name", ["mfcc", "network"])
def test_near_duplicates_are_found_and_other_systems_are_not(backbone, tasks, tmp_path, backbone_name):
    rows = []

    def add_clip(name, samples, split, rate=16_000):
        soundfile.write(tmp_path / f"{name}.wav", samples, rate)
        rows.append({"path": f"{name}.wav", "mos": 1 + len(rows) % 5, "split": split})

    variants = [(0.9, 16_000), (0.5, 16_000), (2, 16_000), (1, 48_000), (1, 22_050), (0.7, 44_100)]
    for index in range(20):
        sentence = synthesize_sentence(index)
        add_clip(f"original{index}", sentence, "train" if index < 16 else "val")
        add_clip(f"noisy{index}", sentence + np.random.default_rng(index).normal(0, 0.03, 16_000), "test")
        if index < len(variants):
            gain, rate = variants[index]
            add_clip(f"copy{index}", gain * resample_poly(sentence, rate, 16_000), "test", rate)
    pl.DataFrame(rows).write_csv(tmp_path / "labels.csv")
    weights = "mfcc" if backbone_name == "mfcc" else backbone
    extract(tmp_path / "labels.csv", weights, name="corpus", frames="none", precision="fp32")

    results = probe("corpus", out=tmp_path / "split", method="ridge")
    assert get_column(tasks[0], tasks[0].train, "id") == {f"original{index}.wav" for index in range(6, 16)}
    assert len(tasks[0].test) == 26
    assert any("another gain or sample rate" in note and "6 clips" in note for note in results.groups[0].notes)
    assert len(find_near_duplicates(tasks[0].features)) == 12

    probe("corpus", out=tmp_path / "folds", method="ridge", folds=4)
    for task in tasks[1:5]:
        test_ids = get_column(task, task.test, "id")
        assert all((f"copy{index}.wav" in test_ids) == (f"original{index}.wav" in test_ids) for index in range(6))


def test_pair_search_matches_brute_force():
    random = np.random.default_rng(0)
    originals = random.normal(size=(300, 32))
    descriptors = np.vstack([originals, originals + random.normal(0, 32**-0.5, originals.shape)])
    durations = 1 + 0.0008 * random.integers(3, size=600)
    is_close = np.linalg.norm(descriptors[:, None] - descriptors, axis=2) < 1
    is_match = is_close & (abs(durations[:, None] - durations) <= 0.001) & ~np.eye(600, dtype=bool)
    assert 100 < is_match.sum() < 500
    assert sorted(_find_pairs(descriptors, durations).T.tolist()) == np.argwhere(is_match).tolist()


@pytest.mark.parametrize(
    "pairs",
    [
        [("corpus", "v2_tiny"), ("corpus_v2", "tiny")],
        [("corpus", "Tiny"), ("corpus", "tiny")],
        [("x" * 240 + "1", "tiny"), ("x" * 240 + "2", "tiny")],
    ],
)
def test_cells_get_distinct_names_and_resume(cache_directory, tmp_path, jobs, pairs):
    for seed, backbone in enumerate(dict.fromkeys(backbone for _, backbone in pairs)):
        write_synthetic_features(cache_directory, backbone, seed=seed, has_frames=False)
    for corpus in {corpus for corpus, _ in pairs} - {"corpus"}:
        open_cache().load_history(corpus).save(replace(open_cache().load_revision("corpus"), name=corpus))
    corpora, backbones = (sorted(set(names)) for names in zip(*pairs, strict=True))

    probe(*pairs[1], out=tmp_path / "out", method="ridge")
    for _ in range(2):
        probe(corpora, backbones, out=tmp_path / "out", method="ridge")
    probe(*pairs[0], out=tmp_path / "out", method="ridge")

    models = {
        path.parent.name.lower(): json.loads(path.read_text()) for path in tmp_path.glob("out/models/*/model.json")
    }
    expected_pairs = [(corpus, backbone) for corpus in corpora for backbone in backbones]
    assert sorted((model["trained_on"], model["backbone"]) for model in models.values()) == expected_pairs
    assert len(jobs) == len(expected_pairs)


def test_results_of_other_methods_are_superseded_with_the_partition(cache_directory, out):
    probe("a", out=out, method="kernel", folds=3)
    mark_as_tuned(cache_directory, "a")
    assert set(probe("a", out=out, method="ridge", folds=3).results["method"]) == {"ridge"}
