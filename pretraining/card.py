"""The card of a pretrained model."""

from collections.abc import Sequence
from pathlib import Path

from calmos_cache.models.config import ModelConfig
from pretraining.copies import NON_SPEECH_COUNT
from pretraining.data import SOURCES
from pretraining.recipe import RidgeRecipe

_TEMPLATE_PATH = Path(__file__).with_name("card.md")


def render_card(config: ModelConfig, recipe: RidgeRecipe, coverages: Sequence[float], nested_srcc: float) -> str:
    """`coverages` has the interval's coverage of each corpus in `config.metrics`."""
    clip_rows = [row for row in config.metrics if row.level == "utterance"]
    system_rows = [row for row in config.metrics if row.level == "system"]
    lines = [
        f"| {clips.corpus} | {clips.n:,} | {clips.srcc:.3f} | {clips.mse:.2f} | {coverage:.0%} "
        f"| {systems.n} | {systems.srcc:.3f} |"
        for clips, systems, coverage in zip(clip_rows, system_rows, coverages, strict=True)
    ]
    return _TEMPLATE_PATH.read_text(encoding="utf-8").format(
        config=config,
        recipe=recipe,
        copy_count=sum(source.copy_count for source in SOURCES),
        burst_count=sum(source.burst_count for source in SOURCES),
        non_speech_count=sum(NON_SPEECH_COUNT for source in SOURCES if source.copy_count),
        metrics="\n".join(lines),
        mean_srcc=sum(row.srcc or 0 for row in clip_rows) / len(clip_rows),
        nested_srcc=nested_srcc,
    )
