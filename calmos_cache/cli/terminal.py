"""Line output, escaped so that file names and table cells cannot inject terminal control sequences."""

import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import click

from calmos_cache.common.errors import escape_control_characters


def print_line(text: object = "", err: bool = False) -> None:
    """Print `text` as exactly one line."""
    click.echo(escape_control_characters(str(text)), err=err)


def print_paragraph(text: str) -> None:
    """Wrap `text` between words on a terminal. In a file or a pipe it remains one line."""
    if not sys.stdout.isatty():
        return print_line(text)
    indent = " " * (len(text) - len(text.lstrip(" ")) + 2)
    text, width = escape_control_characters(text), shutil.get_terminal_size().columns
    click.echo(textwrap.fill(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False))


def print_command(purpose: str, *arguments: object) -> None:
    """Print a calmos-cache command on a line of its own, quoted for the shell."""
    # A relative path that starts with a hyphen would be parsed as an option.
    words = [f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word) for word in arguments]
    print_line(f"To {purpose}:")
    print_line(shlex.join(["calmos-cache", *words]))


def format_bytes(byte_count: int) -> str:
    from rich.filesize import decimal

    return decimal(byte_count)
