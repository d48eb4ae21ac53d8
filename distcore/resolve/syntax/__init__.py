"""Bytes in, plain data and line numbers out. The syntax is told by the content, so any file name will do."""

from __future__ import annotations

import codecs
import re
from typing import Any

from distcore.config.job import plain
from distcore.resolve.syntax.document import Document, refusal, scalar

MAX_BYTES = 1024 * 1024
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON = r'(\{\s*(["}/#]|$)|//|/\*)'
_FLOW_YAML = r"\s*\{\s*\w"
_TOML = r"""(\[[\w."' -]+\]\s*(#|$)|[\w."-]+[ \t]*=)"""


def parse_file(path: str) -> Document:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise refusal(
            "unreadable-file", f"cannot read the file: {reason}", "a config given as text is a path"
        ) from None
    if len(content) > MAX_BYTES:
        raise refusal("file-too-large", "the file is larger than 1 MiB", "check that this is the config file")
    return parse_text(_decode(content))


def parse_text(text: str) -> Document:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    start = next((line.strip() for line in text.split("\n") if line.strip()[:1] not in ("", "#")), "")
    if not start:
        return Document({})
    if re.match(_JSON, start) and not re.match(_FLOW_YAML, text):
        from distcore.resolve.syntax.json import parse
    elif re.match(_TOML, start):
        from distcore.resolve.syntax.toml import parse
    else:
        from distcore.resolve.syntax.yaml import parse
    document = parse(text)
    document.data = plain({} if document.data is None else document.data)
    return document


def parse_value(text: str) -> Any:
    """The value of ``--set KEY=VALUE``: a YAML scalar, or YAML proper where it opens with a bracket or a quote."""
    if not text.startswith(("[", "{", '"', "'")):
        return scalar(text) if text else ""
    from distcore.resolve.syntax.yaml import parse

    return plain(parse(text).data)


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
