"""A study's answer on the terminal: each group's best method, its caveats, and the commands to run next."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import polars as pl

from calmos_cache.cli.tables import print_estimates
from calmos_cache.cli.terminal import print_command, print_line, print_paragraph
from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.common.method_titles import get_method_title
from calmos_cache.evaluation.results import OVERALL, SCALE_COLUMNS
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.serialization import CONFIG_FILE, read_config
from calmos_cache.studies.groups import Entry, Group
from calmos_cache.studies.notes import is_caveat
from calmos_cache.studies.results import Results
from calmos_cache.training.task import TRAINING_SCALE


def print_answer(group: Group, output_directory: Path) -> None:
    best, record = group.ranked_entries[0], group.best_record
    layers = f"layer {record.layer}" if record.layer is not None else f"layers {record.layer_label}"
    details = [] if record.details.members else [layers.replace("layers all", "all layers")]
    details += [f"adapted from {best.key.prior.name}"] if best.key.prior else []
    method = ", ".join([f"{get_method_title(best.key.method)} on {best.key.backbone}", *details])
    print_paragraph(f"{group.title}: the best on validation data is {method}.")
    for (corpus, split), rows in _select_headline_rows(group).group_by("corpus", "split", maintain_order=True):
        print_estimates(_describe_test(group, corpus, split), rows)
    print_line(f"  Model: {output_directory / record.model_path}")
    print_line()


def print_caveats(results: Results) -> None:
    """Print each caveat once, under the titles of its groups unless it applies to all."""
    titles_by_caveat = defaultdict(list)
    for group in results.groups:
        for caveat in dict.fromkeys(_list_caveats(group)):
            titles_by_caveat[caveat].append(group.title)
    caveats_by_heading: dict[str, list[str]] = {"Notes:": []}
    for caveat, titles in titles_by_caveat.items():
        heading = "Notes:" if len(titles) == len(results.groups) else f"Notes ({'; '.join(titles)}):"
        caveats_by_heading.setdefault(heading, []).append(caveat)
    # The commands that add a skipped method's features were logged, and are in the report.
    caveats_by_heading["Notes:"] += [message.partition(" To add them, run:")[0] for message in results.skipped]
    for heading in filter(caveats_by_heading.get, caveats_by_heading):
        print_paragraph(heading)
        for caveat in caveats_by_heading[heading]:
            print_paragraph(f"  - {caveat}")
    if any(caveats_by_heading.values()):
        print_line()


def print_predict_commands(results: Results, output_directory: Path, head_references: Mapping[str, str]) -> None:
    """For the first case that holds no corpus out. `head_references` has each --head's MODULE:FACTORY by name."""
    case_name = min(results.groups, key=lambda group: bool(group.held_out_corpus)).key.case_name
    groups = [group for group in results.groups if group.key.case_name == case_name]
    model_paths = {group.title: group.best_record.model_path for group in groups}
    if len({group.best_record.model_root for group in groups}) == 1:  # one directory scores all targets
        model_paths = {groups[0].case_title: groups[0].best_record.model_root}
    for title, path in model_paths.items():
        purpose = "score your audio" + (
            f" ({title})" if len(results.groups) > len(groups) or len(model_paths) > 1 else ""
        )
        arguments = _list_model_arguments(output_directory / path, head_references)
        print_command(purpose, "predict", output_directory / path, "PATH/TO/AUDIO", *arguments)


def _list_model_arguments(directory: Path, head_references: Mapping[str, str]) -> list[str]:
    """Return the options for what a model does not store: local backbone weights, and the code of custom heads."""
    try:
        configs = [read_config(path.parent) for path in sorted(directory.rglob(CONFIG_FILE))]
    except CalmosError:  # the results remain valid, and predict reports the corrupt model
        return []
    members = [config for config in configs if isinstance(config, ModelConfig)]
    backbones = [entry for config in members for entry in config.backbones if not (entry.hub_id or entry.tuned_from)]
    paths = ",".join(dict.fromkeys(f"PATH/TO/{entry.name}" for entry in backbones))
    arguments = ["--backbone", paths] if paths else []
    for name in dict.fromkeys(config.method for config in members if config.head):
        arguments += ["--head", f"{name}={head_references.get(name, 'MODULE:FACTORY')}"]
    return arguments


def _select_headline_rows(group: Group) -> pl.DataFrame:
    return group.final_rows.filter(group.is_headline, title=group.ranked_entries[0].title)


def _describe_test(group: Group, corpus: str, split: str) -> str:
    record, seed_count = group.best_record, len(group.ranked_entries[0].records)
    clips = record.select_clips(corpus, split)
    if not clips["seen"][0]:
        subject = f"Test on {corpus} (unseen)"
    elif group.key.folds > 1:
        subject = f"{group.key.folds}-fold cross-validation"
    else:
        subject = "Test" if split == "test" else "Validation (no test split)"
        subject += " on all corpora" if corpus == OVERALL else f" on {corpus}" * (corpus != group.key.trained_on)
    low, high = clips.select(SCALE_COLUMNS).row(0)
    subject += f", rated {low:g} to {high:g}" * ((low, high) != TRAINING_SCALE)
    return subject + f", mean of {seed_count} seeds" * (seed_count > 1)


def _list_caveats(group: Group) -> Iterator[str]:
    names = _name_rivals(group)
    if better := group.better_on_test:
        rivals = [f"{names.get(title, title)} in {metric.upper()}" for title, metric in better]
        yield f"Detectably better on the test clips: {format_truncated_list(rivals, separator='; ')}."
    if undecided := [names.get(title, title) for title in group.undecided_titles]:
        yield f"The best method is not detectably better than: {format_truncated_list(undecided, separator='; ')}."
    if baselines := format_truncated_list(group.baselines_undecided_in_srcc, separator="; "):
        yield f"In SRCC, which ignores an offset, the best method is not detectably better than: {baselines}."
    for row in (
        _select_headline_rows(group).filter(pl.col("mse") >= pl.col("constant_mse"), level="utterance").to_dicts()
    ):
        corpus = "all corpora" if row["corpus"] == OVERALL else row["corpus"]
        yield f"On {corpus}, the best method's MSE is no lower than that of always predicting the training mean."
    if group.selection_warning:
        yield group.selection_warning
    yield from filter(is_caveat, group.notes)
    yield from _describe_row_notes(group.final_rows.filter(group.is_headline))


def _name_rivals(group: Group) -> dict[str, str]:
    """Full names by `Entry.title`, with the backbone only if it is not the best method's."""

    def format_name(entry: Entry) -> str:
        backbone = f" on {entry.key.backbone}" * (entry.key.backbone != group.best_record.key.backbone)
        return ", ".join(filter(None, [get_method_title(entry.key.method) + backbone, entry.key.variant]))

    return {entry.title: format_name(entry) for entry in group.entries}


def _describe_row_notes(rows: pl.DataFrame) -> Iterator[str]:
    """Explain missing metrics and intervals. A note names its corpora, methods and levels unless it applies to all."""
    for (note,), noted in rows.drop_nulls("note").group_by("note", maintain_order=True):
        scopes = [
            format_truncated_list(noted[column].unique(maintain_order=True)) + suffix
            for column, suffix in [("corpus", ""), ("title", ""), ("level", " level")]
            if noted[column].n_unique() < rows[column].n_unique()
        ]
        scope = f" ({'; '.join(scopes)})" if scopes else ""
        yield f"{note[0].upper()}{note[1:]}{scope}."
