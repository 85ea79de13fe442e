"""Random command sequences on two caches and a remote, checked against a model of the labels."""

import random
from collections import Counter
from dataclasses import dataclass

import polars as pl
import pytest

from calmos_cache import CalmosError, extract, finetune, open_cache, pull, push, relabel
from calmos_cache.studies import study as running
from tests.support import write_corpus

CLIP_COUNT = 14
REQUIRED_CLIP_COUNT = 9  # every full table lists these, so that finetune has all three splits
COMMANDS = ["extract"] * 4 + ["relabel", "relabel", "extract --relabel", "finetune", "push", "push", "pull", "pull"]


@dataclass(frozen=True)
class ModelRevision:
    rows: frozenset  # of (clip index, mos, language)
    ancestors: frozenset

    @property
    def labels(self):
        return {clip: (mos, language) for clip, mos, language in self.rows}


def find_heads(revisions):
    return revisions - {ancestor for revision in revisions for ancestor in revision.ancestors}


def has_conflicting_heads(revisions):
    return len({head.rows for head in find_heads(revisions)}) > 1


def add_revision(revisions, labels):
    rows = frozenset((clip, *values) for clip, values in labels.items())
    if [head.rows for head in find_heads(revisions)] != [rows]:
        revisions.add(ModelRevision(rows, frozenset(revisions)))


def predict_labels(revisions, command, table, others):
    """Return the labels after `command`, or None if it must be rejected."""
    if has_conflicting_heads(revisions):
        return None
    current = next(iter(find_heads(revisions))).labels
    if command == "relabel" and table.keys() - current.keys():
        return None
    if "relabel" in command:
        if others == "keep":
            return current | table
        return table if others == "drop" or table.keys() >= current.keys() else None
    dropped_clips = {clip for revision in revisions for clip in revision.labels} - current.keys()
    return table if table.items() >= current.items() and dropped_clips.isdisjoint(table) else None


def generate_table(generator, current, earlier_tables):
    """Return the current labels or a stale table, with up to two edits."""
    table = dict(generator.choice([current, current, generator.choice(earlier_tables)]))
    for _ in range(generator.randrange(3)):
        edit = generator.choice(["add", "add", "remove", "score", "language"])
        optional_clip = generator.randrange(REQUIRED_CLIP_COUNT, CLIP_COUNT)
        clip = generator.choice(sorted(table))
        mos, language = table[clip]
        if edit == "add":
            table.setdefault(optional_clip, (3.0, "en"))
        elif edit == "remove":
            table.pop(optional_clip, None)
        elif edit == "score":
            table[clip] = (generator.randint(2, 10) / 2, language)
        else:
            table[clip] = (mos, generator.choice(["en", "fr"]))
    return table


def write_table(path, table):
    rows = [
        (f"wav/{clip}.wav", mos, language, ("train", "val", "test")[clip % 3])
        for clip, (mos, language) in sorted(table.items())
    ]
    pl.DataFrame(rows, ["path", "mos", "language", "split"], orient="row").write_csv(path)


def read_labels(cache):
    clips = open_cache(cache).load_revision("corpus").clips
    return {int(id[4:-4]): (mos, language) for id, mos, language in clips["id", "mos", "language"].iter_rows()}


def test_labels_change_only_by_relabel(tmp_path, backbone, monkeypatch, get_trial_count):
    monkeypatch.setattr(running, "write_report", lambda results: None)
    generator = random.Random(0)
    table_path = write_corpus(tmp_path / "corpus", CLIP_COUNT)
    caches = [tmp_path / "first", tmp_path / "second"]
    remote = tmp_path / "remote"
    earlier_tables = [{clip: (1 + clip / 4, "en") for clip in range(REQUIRED_CLIP_COUNT + 2)}]
    write_table(table_path, earlier_tables[0])
    model = {location: set() for location in [*caches, remote]}
    for cache in caches:
        extract(table_path, "mfcc", cache=cache, frames="none")
        add_revision(model[cache], earlier_tables[0])
    push(remote, cache=caches[0])
    model[remote] |= model[caches[0]]

    def run_command(command, cache, others, step):
        if command == "relabel":
            relabel(table_path, cache=cache, others=others)
        elif command == "finetune":
            finetune(table_path, backbone, cache=cache, out=tmp_path / f"out{step}", epochs=1, precision="fp32")
        else:
            extract(table_path, "mfcc", cache=cache, frames="none", relabel="relabel" in command, others=others)

    outcome_counts = Counter()
    for step in range(get_trial_count(80, 400)):
        cache, command = generator.choice(caches), generator.choice(COMMANDS)
        revisions = model[cache]
        if command == "push":
            push(remote, cache=cache)
            model[remote] |= revisions
        elif command == "pull":
            pull(remote, cache=cache)
            revisions |= model[remote]
        elif has_conflicting_heads(revisions):
            outcome_counts["conflict"] += 1
            with pytest.raises(CalmosError, match="conflicting"):
                run_command(command, cache, None, step)
            table = generator.choice(earlier_tables)
            write_table(table_path, table)
            name = f"corpus@{open_cache(cache).load_history('corpus').head_ids[0]}"
            extract(table_path, "mfcc", cache=cache, frames="none", name=name, relabel=True, others="drop")
            add_revision(revisions, table)
        else:
            table = generate_table(generator, read_labels(cache), earlier_tables)
            earlier_tables.append(table)
            others = generator.choice([None, "drop"]) if "relabel" in command else None
            if command == "relabel" and generator.random() < 0.5:
                table, others = dict(generator.sample(sorted(table.items()), 3)), generator.choice([None, "keep"])
            write_table(table_path, table)
            expected_labels = predict_labels(revisions, command, table, others)
            outcome_counts[command, expected_labels is not None] += 1
            if expected_labels is None:
                with pytest.raises(CalmosError, match=r"conflicts with the cached labels|no single match"):
                    run_command(command, cache, others, step)
            else:
                run_command(command, cache, others, step)
                add_revision(revisions, expected_labels)

        if has_conflicting_heads(revisions):
            with pytest.raises(CalmosError, match="conflicting"):
                read_labels(cache)
        else:
            assert read_labels(cache) == next(iter(find_heads(revisions))).labels, f"step {step}: {command}"

    commands = ("extract", "relabel", "finetune")
    assert outcome_counts.keys() >= {"conflict", *((command, ok) for command in commands for ok in (True, False))}
