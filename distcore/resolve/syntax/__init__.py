"""Parse a config's file or text into plain data, with the line of each key."""

from __future__ import annotations

import importlib
import os
from dataclasses import replace
from typing import Literal

from distcore.config.mappings import plain
from distcore.errors import ConfigError
from distcore.resolve.syntax.document import Document, lines_with_odd_spaces, odd_space_error, refusal, scalar

MAX_BYTES = 1024 * 1024
NAMING_RULE = "a name that ends in .json or .toml is read as such, and any other as YAML"
Syntax = Literal["yaml", "json", "toml"]
_SYNTAX_BY_EXTENSION: dict[str, Syntax] = {
    ".yaml": "yaml",
    ".yml": "yaml",
    ".json": "json",
    ".jsonc": "json",
    ".toml": "toml",
}


def parse_file(path: str) -> Document:
    """Parse a UTF-8 file in the syntax that its extension names, or else as YAML."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        hint = "give the path of a config file; a string is always taken for a path"
        raise refusal("unreadable-file", f"cannot read the file: {reason}", hint) from None
    if len(content) > MAX_BYTES:
        raise refusal("file-too-large", "the file is larger than 1 MiB", "check that this is the config file")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_text(line=error.object.count(b"\n", 0, error.start) + 1) from None
    extension = os.path.splitext(path)[1].lower()
    try:
        return parse_text(text, _SYNTAX_BY_EXTENSION.get(extension, "yaml"))
    except ConfigError as error:
        (finding,) = error.findings
        if finding.code == "syntax":
            raise ConfigError(replace(finding, hint=f"{finding.hint} ({NAMING_RULE})")) from None
        raise


def parse_text(text: str, syntax: Syntax) -> Document:
    """Parse ``text``. Each parser is imported when it is first needed, since YAML's is slow to import."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        document: Document = importlib.import_module(f"{__name__}.{syntax}").parse(text)
    except ConfigError as error:
        raise _with_plainer_cause(error, text) from None
    plain(document.written)  # enforces the size limits before anything else walks the data
    return document


def parse_value(text: str) -> object:
    """The value of ``--set KEY=VALUE``: a YAML scalar, or any YAML if it starts with a bracket or a quote."""
    if not text.startswith(("[", "{", '"', "'")):
        return scalar(text) if text else ""
    return parse_text(text, "yaml").written


def _with_plainer_cause(error: ConfigError, text: str) -> ConfigError:
    """The parser's error, or one that names what a parser cannot: an invisible character or a pasted code fence."""
    (finding,) = error.findings
    if finding.code != "syntax":
        return error
    if "\0" in text:
        return _not_text()
    lines_read = text.split("\n")[: finding.line or 0]
    if lines_read and lines_read[-1].startswith("```"):
        hint = "remove the lines that start with ```"
        return refusal("syntax", "this line is a Markdown code fence", hint, finding.line)
    odd_lines = lines_with_odd_spaces("\n".join(lines_read))
    return odd_space_error(min(odd_lines)) if odd_lines else error


def _not_text(line: int | None = None) -> ConfigError:
    message = "the file is not UTF-8 text; it may be UTF-16, in a Windows code page, or binary"
    hint = "save it as UTF-8; in PowerShell, write it with Set-Content -Encoding utf8 in place of >"
    return refusal("not-text", message, hint, line)
