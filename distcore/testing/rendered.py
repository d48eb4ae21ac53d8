"""Read a rendered job as its cluster would, without running anything."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator

from ruamel.yaml import YAML

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
_SHELL_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s'"\\;&|<>()])+""")
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_LIST = re.compile(rf"\[\s*{_JSON_STRING}(?:\s*,\s*{_JSON_STRING})*\s*\]")


def strings_in(text: str, depth: int = 5) -> Iterator[str]:
    """Every string that comes out of ``text`` when it is read as JSON, YAML or shell, or as one inside another."""
    for string in {*_data_strings(text), *_shell_words(text)} - {text}:
        for spelling in {string, string.replace("$$", "$")}:  # Kubernetes reads $$ as $
            yield spelling
            if depth > 0:
                yield from strings_in(spelling, depth - 1)


def _data_strings(text: str) -> Iterator[str]:
    for embedded in _JSON_LIST.findall(text):  # as in HCL, TOML or Python
        with contextlib.suppress(ValueError):
            yield from json.loads(embedded)
    with contextlib.suppress(Exception):  # most text is not YAML, and the parser fails on it in many ways
        yield from _leaves(list(YAML(typ="safe", pure=True).load_all(text)))


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _leaves(item)


def _shell_words(text: str) -> Iterator[str]:
    """Unlike shlex, this knows that ``$`` and backticks are expanded inside double quotes, and drops them there."""

    def unquote(match: re.Match[str]) -> str:
        part = match[0]
        if part.startswith('"'):
            return re.sub(r"""\\([$`"\\])|[$`]""", lambda inner: inner[1] or "", part[1:-1])
        return part[1:-1] if part.startswith("'") else part[1:]

    for line in text.splitlines():
        for word in _SHELL_WORD.findall(line):
            yield re.sub(rf"{_QUOTED}|[$`]", unquote, word)
