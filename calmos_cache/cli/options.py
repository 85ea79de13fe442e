"""Options that several commands take."""

import shlex
from collections.abc import Callable
from functools import reduce
from typing import Any

import click

from calmos_cache.cli.heads import import_factory
from calmos_cache.common.precision import AUTO, PRECISION_CHOICES

Decorator = Callable[[Any], Any]

WEIGHTS_HELP = "Directory or Hugging Face id of the backbone's weights.  [default: from model.json]"


def combine_options(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def make_mapping_option(
    flag: str,
    metavar: str,
    help: str,
    normalize_key: Callable[[str], str] = str,
    parse_value: Callable[[str], object] = str,
    parameter: str | None = None,
) -> Decorator:
    """Create a repeatable NAME=VALUE option, whose value is a dict."""

    def parse_mapping(context: click.Context, option: click.Parameter, arguments: tuple[str, ...]) -> dict[str, object]:
        pairs = [argument.partition("=") for argument in arguments]
        mapping = {normalize_key(key.strip()): value for key, _, value in pairs if value}
        if len(mapping) < len(arguments):
            raise click.BadParameter(f"expected {metavar}, once for each name, but got {shlex.join(arguments)}")
        context.meta[flag] = mapping  # unparsed, for the commands that are suggested next
        return {key: parse_value(value) for key, value in mapping.items()}

    names = filter(None, [flag, parameter])
    return click.option(*names, multiple=True, callback=parse_mapping, metavar=metavar, help=f"{help} Repeatable.")


def make_precision_option(auto_rule: str) -> Decorator:
    help = f"Precision of the backbone. auto is {auto_rule}."
    return click.option("--precision", type=click.Choice(PRECISION_CHOICES), default=AUTO, help=help)


corpora = click.argument("corpora", metavar="CORPUS...", nargs=-1, required=True)
heads = make_mapping_option(
    "--head",
    "NAME=MODULE:FACTORY",
    "A custom head. MODULE is a module's name or a .py file, and FACTORY creates its nn.Module.",
    parse_value=import_factory,
    parameter="heads",
)
backbone = click.option(
    "--backbone",
    required=True,
    metavar="NAMES",
    help="Pretrained speech models, comma-separated: names, Hugging Face ids or directories.",
)
cache = click.option("--cache", metavar="DIR", help="Cache directory.  [default: $CALMOS_CACHE_DIR, else ./cache]")
name = click.option("--name", help="Corpus name in the cache.  [default: the directory name]")
device = click.option(
    "--device",
    default="auto",
    help="cpu, mps, cuda:N, cuda:all or a list, with a worker for each. auto is the first usable GPU, else the CPU.",
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address.")
scale = click.option("--scale", type=(float, float), metavar="LOW HIGH", help="Rating scale.  [default: 1 5]")
skip_missing = click.option("--skip-missing", is_flag=True, help="Skip clips whose audio is missing or unusable.")
column = make_mapping_option("--column", "NAME=HEADER", "The table's header for a column, such as mos=OVR.", str.lower)
