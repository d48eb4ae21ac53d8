"""Parse a config's file or text into plain data, with the line of each key."""

from __future__ import annotations

import codecs
import contextlib
import importlib
import os
import re

from distcore.config.mappings import plain
from distcore.errors import ConfigError
from distcore.resolve.syntax.document import Document, lines_with_odd_spaces, odd_space_error, refusal, scalar

MAX_BYTES = 1024 * 1024
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SYNTAX_BY_EXTENSION = {".json": "json", ".toml": "toml", ".yaml": "yaml", ".yml": "yaml"}
_JSON_START = r'(\{\s*(["}/#]|$)|//|/\*)'
_FLOW_YAML_START = r"\s*\{\s*\w"
_TOML_START = r"""(\[\[?[\w."' -]+\]\]?\s*(#|$)|[\w."-]+[ \t]*=)"""


def parse_file(path: str) -> Document:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        hint = "give the path of a config file; a string is always taken for a path"
        raise refusal("unreadable-file", f"cannot read the file: {reason}", hint) from None
    if len(content) > MAX_BYTES:
        raise refusal("file-too-large", "the file is larger than 1 MiB", "check that this is the config file")
    return parse_text(_decode(content), _SYNTAX_BY_EXTENSION.get(os.path.splitext(path)[1].lower()))


def parse_text(text: str, syntax: str | None = None) -> Document:
    """Parse ``text`` in the given syntax, or else in the one that its first line suggests."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    first_line = next((line.strip() for line in text.split("\n") if line.strip()[:1] not in ("", "#")), "")
    if not first_line:
        return Document(None)
    if first_line.startswith("```"):
        line = text.count("\n", 0, text.index(first_line)) + 1
        raise refusal("syntax", "this line is a Markdown code fence", "remove the lines that start with ```", line)
    if re.match(_JSON_START, first_line) and not re.match(_FLOW_YAML_START, text):
        apparent = "json"
    else:
        apparent = "toml" if re.match(_TOML_START, first_line) else "yaml"
    if syntax not in (None, apparent):
        # Version 0.1 ignored extensions, so a misnamed file that is valid in its apparent syntax keeps its meaning.
        with contextlib.suppress(ConfigError):
            if isinstance((document := _parse(text, apparent)).data, dict):
                return document
    return _parse(text, syntax or apparent)


def parse_value(text: str) -> object:
    """The value of ``--set KEY=VALUE``: a YAML scalar, or any YAML if it starts with a bracket or a quote."""
    if not text.startswith(("[", "{", '"', "'")):
        return scalar(text) if text else ""
    return _parse(text, "yaml").written


def _parse(text: str, syntax: str) -> Document:
    try:
        document: Document = importlib.import_module(f"{__name__}.{syntax}").parse(text)
    except ConfigError as error:
        finding = error.findings[0]
        earlier = [line for line in lines_with_odd_spaces(text) if line <= (finding.line or 0)]
        if finding.code == "syntax" and earlier:
            raise odd_space_error(min(earlier)) from None
        raise
    plain(document.written)  # enforces the size limits before anything else walks the data
    return document


def _decode(content: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)), "utf-8-sig")
    hint = "save it as UTF-8 text, in YAML, TOML or JSON"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise refusal("not-text", "the file is binary, or its encoding is not UTF-8", hint, line) from None
    if re.search(r"[\x00-\x08\x0e-\x1f]", text):
        raise refusal("not-text", "the file is binary, or UTF-16 without a byte-order mark", hint)
    return text
