"""The user-facing exception, and helpers that format and escape its messages."""

import re
from collections.abc import Collection, Iterable

# C0 and C1 controls, line and paragraph separators, bidirectional overrides, and bytes that were not UTF-8.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class CalmosError(Exception):
    """An error that the user can fix. The message names the file, the value and the remedy."""


class EscapedText(str):
    """An already escaped message, whose line breaks are intended. `+` preserves the type; an f-string does not."""

    def __str__(self) -> "EscapedText":
        return self

    def __add__(self, other: str) -> "EscapedText":
        return EscapedText("".join([self, escape_message(other)]))

    def __radd__(self, other: str) -> "EscapedText":
        return EscapedText("".join([escape_message(other), self]))


def escape_message(message: str) -> str:
    return message if isinstance(message, EscapedText) else escape_control_characters(message)


def join_lines(lines: Iterable[str], indent: str = "") -> EscapedText:
    """`indent` precedes every line but the first."""
    return EscapedText(f"\n{indent}".join(map(escape_message, lines)))


def escape_control_characters(text: str) -> str:
    """Replace each control character, line breaks included, by its Python escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_truncated_list(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    texts = [escape_control_characters(str(item)) for item in items]
    suffix = [f"and {len(texts) - limit:,} more"] if len(texts) > limit else []
    return separator.join(texts[:limit] + suffix)


def format_error_list(heading: str, errors: Iterable[object]) -> EscapedText:
    return join_lines([heading, EscapedText(format_truncated_list(errors, 10, "\n  "))], "  ")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise CalmosError(f"{option} cannot be {value!r}. Choose from {', '.join(choices)}.")
