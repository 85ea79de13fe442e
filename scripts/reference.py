"""Generates docs/reference.md from the commands' help and the public docstrings. Run `make reference`."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import click

import calmos_cache
from calmos_cache.cli import main

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"

# The members that users may rely on. The others serve the package itself.
_PUBLIC_MEMBERS = {
    "Cache": ["features"],
    "Comparison": ["systems", "differences", "worst", "audio", "notes", "failures", "to_json"],
    "Features": ["mean", "read_means", "frames", "frame_layers", "targets"],
    "Model": ["score", "predict", "predict_timeline", "targets"],
    "Removal": ["byte_count", "carry_out"],
    "Results": ["results", "summary", "layers", "predictions", "comparisons", "gaps", "means"],
    "Scorer": ["forward"],
}
# These commands come first, since an option is described under the first command that has it.
_FIRST_COMMANDS = ["extract", "relabel", "probe", "finetune", "run", "report", "evaluate", "predict", "compare"]
_LINE_WIDTH = 120
_INTRODUCTION = """\
# Reference

`make reference` generates this page from the commands' help and the docstrings. [Concepts](concepts.md) defines
its terms.

## Commands

Results go to stdout, and progress to stderr. Invalid input gives one message and a non-zero exit status. `NAMES` is a
comma-separated list."""
_PYTHON_INTRODUCTION = """\
## Python functions and classes

Tables are polars data frames. [Python](python.md) has examples."""


def generate_page() -> str:
    paragraphs = [_INTRODUCTION, *describe_commands(), _PYTHON_INTRODUCTION, *describe_package()]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def describe_commands() -> Iterator[str]:
    first_commands: dict[str, str] = {}  # by the text of an option
    for name in dict.fromkeys([*_FIRST_COMMANDS, *sorted(main.commands)]):
        command = main.commands[name]
        context = click.Context(command, show_default=True)
        yield f"### {name}"
        yield f"`calmos-cache {name} {' '.join(command.collect_usage_pieces(context))}`"
        yield from map(wrap_text, inspect.cleandoc(command.help or "").split("\n\n"))

        items: list[str] = []
        shared_flags: dict[str, list[str]] = {}  # by the command that describes them
        for option in (parameter for parameter in command.params if isinstance(parameter, click.Option)):
            item = format_item(*option.get_help_record(context) or ("", ""))
            if (first_command := first_commands.setdefault(item, name)) == name:
                items.append(item)
            else:
                shared_flags.setdefault(first_command, []).append(f"`{option.opts[0]}`")
        items += [
            wrap_text(f"- As in [{other}](#{other}): {', '.join(flags)}") for other, flags in shared_flags.items()
        ]
        yield "\n".join(items)


def describe_package() -> Iterator[str]:
    described_classes: set[type] = set()
    for name in calmos_cache.__all__:
        value = getattr(calmos_cache, name)
        yield f"### calmos_cache.{name}"
        if value is not calmos_cache.CalmosError:  # which has no signature
            yield format_signature(name, value)
        yield from format_docstring(value)
        yield from describe_result(value, described_classes)


def describe_result(function: Callable[..., Any], described_classes: set[type]) -> Iterator[str]:
    """Describe the package's class that `function` returns, alone or in a list, unless it is described already."""
    annotation: Any = inspect.get_annotations(function).get("return")
    (result, *_) = get_args(annotation) or [annotation]
    if not getattr(result, "__module__", "").startswith("calmos_cache.") or result in described_classes:
        return
    described_classes.add(result)
    yield f"#### {result.__name__}"
    yield from format_docstring(result)
    members = {name: getattr(result, name) for name in _PUBLIC_MEMBERS.get(result.__name__, [])}
    methods = {name: member for name, member in members.items() if inspect.isfunction(member)}
    yield "\n".join(format_item(name, member.__doc__) for name, member in members.items() if name not in methods)
    for name, method in methods.items():
        yield format_signature(f"{result.__name__}.{name}", method)
        yield from format_docstring(method)
        yield from describe_result(method, described_classes)


def format_signature(name: str, function: Callable[..., Any]) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return wrap_text(f"**`{name}{inspect.Signature(parameters)}`**")


def format_docstring(value: object) -> Iterator[str]:
    """Convert a docstring in Google's style to Markdown paragraphs."""
    for paragraph in inspect.cleandoc(value.__doc__ or "").split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading in ("Args:", "Attributes:"):
            entries = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            yield "\n".join(format_item(names, text) for names, text in entries)
        elif heading == "Raises:":
            yield wrap_text(re.sub(r"^\s*(\w+):", r"Raises `\1`:", body))
        else:
            yield "\n".join(map(wrap_text, re.split(r"\n(?=- )", paragraph)))


def format_item(name: str, text: str) -> str:
    return wrap_text(f"- `{name}`: {text}")


def wrap_text(text: str) -> str:
    indent = "  " * text.startswith("- ")
    words = " ".join(text.split())
    return textwrap.fill(words, _LINE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(generate_page(), encoding="utf-8")
