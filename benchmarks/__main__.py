"""Runs the commands of docs/benchmarks.md, and writes each one's output beneath it.

With WORDS, only the commands that contain one of them. A command is skipped, and its output unchanged, if it requires
a missing GPU or an unset environment variable.
"""

import compileall
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import torch

REPOSITORY = Path(__file__).parent.parent
PAGE = REPOSITORY / "docs" / "benchmarks.md"
BLOCK_PATTERN = re.compile(
    r"```sh\n(?P<command>python -m benchmarks\.[^\n]*)\n```\n(?P<output>.*?)<!-- end -->", re.DOTALL
)


def get_skip_reason(command):
    if "cuda" in command and not torch.cuda.is_available():
        return "it needs a GPU"
    return next((f"${name} is not set" for name in re.findall(r"\$(\w+)", command) if not os.environ.get(name)), None)


def run_benchmark(command):
    arguments = map(os.path.expandvars, command.split()[1:])
    process = subprocess.run([sys.executable, *arguments], cwd=REPOSITORY, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        raise click.ClickException(f"{command} failed. Earlier results are saved in the page.")
    return process.stdout.strip()


@click.command(help=__doc__)
@click.argument("filters", metavar="[WORDS]...", nargs=-1)
@click.option("--page", type=click.Path(exists=True, path_type=Path), default=PAGE)
def main(filters, page):
    compileall.compile_dir(REPOSITORY / "calmos_cache", quiet=1)  # as pip does, since start-up is timed
    for block_index, command in enumerate(block["command"] for block in BLOCK_PATTERN.finditer(page.read_text())):
        if filters and not any(text in command for text in filters):
            continue
        if reason := get_skip_reason(command):
            click.echo(f"Skipped, since {reason}: {command}")
            continue
        click.echo(command)
        output, text = run_benchmark(command), page.read_text()
        start, end = list(BLOCK_PATTERN.finditer(text))[block_index].span("output")
        page.write_text(f"{text[:start]}\n{output}\n\n{text[end:]}")


if __name__ == "__main__":
    main()
