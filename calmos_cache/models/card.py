"""A model's README.md, in the form of a Hugging Face model card."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence

from calmos_cache.common.constants import METRICS, MFCC
from calmos_cache.models.config import (
    BackboneEntry,
    EnsembleConfig,
    ModelConfig,
    ModelDescription,
    MultiTargetConfig,
    PredictionInterval,
    SingleTargetConfig,
)
from calmos_cache.models.methods import METHODS

_TEMPLATE = """\
---
{front_matter}
---

# {name}

Predicts listeners' mean score for a clip of speech. MODEL is this directory, or its Hugging Face id.

```sh
calmos-cache predict MODEL AUDIO...{options}
```

{properties}

{sections}

## Limits

- Scores are relative to that corpus's listening test. On other languages, voices or distortions, both
  their offset and their ranking can be wrong.
- {interval}
- Clips far from the training audio, such as silence, noise or music, are flagged as `unfamiliar`, and their
  scores are unreliable. An unflagged clip may still differ from the training audio.
- Audio is mixed to mono at 16 kHz, so content above 8 kHz is ignored. Most backbones also discard its level.
- It does not verify the spoken text. The corpus's and the backbone's licenses may restrict its use.
{head_limits}"""
_MEMBER_LIMITS = "The limits in each member's README.md also apply."


def render_model_card(config: ModelConfig) -> str:
    properties = {
        "Layer": format_layers(config.layer, config.max_layer),
        "Adapted from": config.prior.name if config.prior else None,
        "Recipe": config.recipe.name,
    }
    sections = {"Metrics": _format_metrics(config)}
    interval = _format_interval(config.interval)
    return _render_card(config.name, config, [config], properties, sections, interval, _collect_head_limits(config))


def render_ensemble_card(config: EnsembleConfig, members: Sequence[ModelConfig]) -> str:
    rows = [
        [
            f"members/{index}",
            f"{entry.weight:.4f}",
            member.method,
            member.backbone,
            format_layers(member.layer, member.max_layer),
            member.name,
        ]
        for index, (entry, member) in enumerate(zip(config.members, members, strict=True))
    ]
    table = _format_table(["directory", "weight", "method", "backbone", "layer", "name"], rows)
    offset = f"{config.offset:.4f} plus " if config.offset else ""
    formula = f"The score is {offset}the weighted sum of these models' scores, clipped to the scale."
    sections = {"Members": f"{formula}\n\n{table}", "Metrics": _format_metrics(config)}
    return _render_card(config.name, config, members, {}, sections, _format_interval(config.interval), [_MEMBER_LIMITS])


def render_multi_target_card(
    config: MultiTargetConfig, members: Sequence[SingleTargetConfig], head_configs: Sequence[ModelConfig]
) -> str:
    """`members` has each target's model, and `head_configs` the same with each ensemble replaced by its members."""
    properties = {"Target": None, "Scale": None, "Targets": ", ".join(config.targets)}
    properties["Primary target"] = config.primary_target
    sections = {"Targets": "`predict` prints a column for each target. Its model, in targets/, also works alone."}
    for target, member in zip(config.targets, members, strict=True):
        title = "Metrics of {}, from {:g} to {:g}".format(_escape_markdown(target), *member.scale)
        sections[title] = _format_metrics(member)
    interval = "Each target has its own interval, in the columns `TARGET_low` and `TARGET_high`."
    return _render_card(config.name, members[0], head_configs, properties, sections, interval, [_MEMBER_LIMITS])


def _render_card(
    name: str,
    description: ModelDescription,
    head_configs: Sequence[ModelConfig],
    extra_properties: Mapping[str, str | None],
    sections: Mapping[str, str],
    interval: str,
    limits: Sequence[str],
) -> str:
    backbones = {backbone.id: backbone for config in head_configs for backbone in config.backbones}.values()
    hub_ids = dict.fromkeys(backbone.hub_id for backbone in backbones)
    front_matter = {
        "library_name": "calmos-cache",
        "tags": ["audio", "speech-quality", "mean-opinion-score"],
        "base_model": [hub_id for hub_id in hub_ids if hub_id not in (None, MFCC)],
    }
    properties = {
        "Corpus": description.corpus,
        "Target": description.target,
        "Case": description.case,
        "Scale": "{:g} to {:g}".format(*description.scale),
        "Method": description.method,
        "Backbone": ", ".join(map(_format_backbone, backbones)),
        **extra_properties,
        "Seed": None if description.seed is None else str(description.seed),
        "Version of calmos-cache": description.version,
    }
    can_locate_weights = all(backbone.hub_id or backbone.tuned_from for backbone in backbones)
    options = [] if can_locate_weights else ["--backbone DIRECTORY"]
    head_names = {config.method for config in head_configs if config.head}
    options += [f"--head {shlex.quote(f'{head_name}=MODULE:FACTORY')}" for head_name in sorted(head_names)]
    return _TEMPLATE.format(
        front_matter="\n".join(f"{key}: {json.dumps(value)}" for key, value in front_matter.items() if value),
        name=_escape_markdown(name),
        options="".join(f" {option}" for option in options),
        properties="\n".join(f"- **{key}:** {_escape_markdown(text)}" for key, text in properties.items() if text),
        sections="\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items()),
        interval=interval,
        head_limits="".join(f"- {item}\n" for item in limits),
    )


def format_layers(layer: int | None, max_layer: int | None) -> str:
    if layer is not None:
        return str(layer)
    return "all" if max_layer is None else f"0 to {max_layer}"


def _collect_head_limits(config: ModelConfig) -> list[str]:
    if config.head:
        option = _escape_markdown(f"--head {config.method}=MODULE:FACTORY")
        return [f"Its head is custom, and this directory contains no code. Pass the factory with {option}."]
    limits = METHODS[config.method].head_class.describe_limits(config)
    if config.prior:
        limits.append("It contains the model that it was adapted from, whose terms also apply.")
        limits += [f"From that model: {item}" for item in _collect_head_limits(config.get_prior_config())]
    return limits


def _format_backbone(backbone: BackboneEntry) -> str:
    if backbone.hub_id == MFCC:
        return MFCC
    location = "fine-tuned, in backbone/" if backbone.tuned_from else "not in this directory"
    return f"{backbone.hub_id or backbone.name} (weights {backbone.id[:8]}; {location})"


def _format_metrics(config: SingleTargetConfig) -> str:
    header = ["corpus", "split", "level", "n", *map(str.upper, METRICS), "MSE of the training mean"]
    rows = []
    for row in config.metrics:
        values = [getattr(row, name) for name in (*METRICS, "constant_mse")]
        numbers = ["" if value is None else f"{value:.3f}" for value in values]
        rows.append([row.corpus, row.split, row.level, str(row.n), *numbers])
    return f"{_format_table(header, rows)}\n\n{_escape_markdown(' '.join(config.notes))}"


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    table = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in table)


def _format_interval(interval: PredictionInterval) -> str:
    if interval.radius is None:
        return f"It gives no interval: {interval.reason}."
    return (
        f"`low` and `high` are the score ± {interval.radius:.2f}. They cover the listeners' mean for "
        f"{interval.coverage:.0%} of clips distributed like its {interval.clip_count} validation clips. There is no "
        "guarantee for other audio, including a new system if the validation systems also occurred in training."
    )


def _escape_markdown(text: str) -> str:
    """Also collapses whitespace, so that the result is one line."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))
