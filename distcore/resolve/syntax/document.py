"""What the YAML, JSON and TOML parsers share."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from distcore.config.mappings import Unquoted, plain
from distcore.errors import ConfigError
from distcore.findings import Finding

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
#: A non-breaking, wide or zero-width space in a line's indentation, or straight after its key.
_ODD_SPACE = re.compile(
    r"""([ \t-]*(\w[\w.-]*:)?|[ \t]*("[\w.-]+":|\w[\w.-]* =))[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"""
)


@dataclass
class Document:
    """A parsed file, or a mapping that stands for one."""

    #: The content, in which numbers, booleans and nulls may still be ``Unquoted``. None for an empty file.
    written: Any
    #: The line of each dotted key.
    lines: dict[str, int] = field(default_factory=dict)
    #: Each key that a mapping has twice, with the line of the later one.
    repeats: list[tuple[str, int]] = field(default_factory=list)

    @property
    def data(self) -> object:
        """The content as plain data."""
        return plain(self.written)


def refusal(code: str, message: str, hint: str, line: int | None = None) -> ConfigError:
    """An error about a file as a whole, at ``line`` if that is known."""
    return ConfigError(Finding(severity="error", code=code, message=message, hint=hint, line=line))


def lines_with_odd_spaces(text: str) -> set[int]:
    return {number for number, line in enumerate(text.split("\n"), 1) if _ODD_SPACE.match(line)}


def odd_space_error(line: int) -> ConfigError:
    message = "this line has a non-breaking space, or another special space, where an ordinary one is needed"
    return refusal("syntax", message, "replace such spaces with ordinary ones; text from web pages has them", line)


def scalar(text: str) -> Unquoted | str:
    """An unquoted value by YAML 1.2's rules, in which ``no`` and ``12:00:00`` are text.

    A number with a leading zero is text too, since it is octal to some tools and an account's name to others.
    """
    if text.lower() in _WORDS:
        return Unquoted(text, _WORDS[text.lower()])
    if len(text) > 100:
        return text
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*|0x[0-9a-fA-F]+|0o[0-7]+)", text):
        return Unquoted(text, int(text, 0))
    if re.fullmatch(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)", text):
        return Unquoted(text, float(text))
    return text


def unquoted_float(text: str) -> Unquoted:
    return Unquoted(text, float(text))
