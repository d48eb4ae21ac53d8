"""JSON, with the comments and trailing commas that people leave in it."""

from __future__ import annotations

import json
import re

from distcore.config.mappings import MAX_DEPTH, Unquoted, too_complex
from distcore.redact import SECRET_NAME
from distcore.resolve.syntax.document import Document, refusal, unquoted_float

# An unterminated string or comment still matches, so that no pattern is retried at every later position.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_TOKEN = re.compile(rf"({_STRING})(?=(\s*:)?)|[\[\]{{}}\n]")


def parse(text: str) -> Document:
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(r".", " ", match[0]), text)
    if not text.strip():
        return Document(None)
    document = _index(text)
    try:
        document.written = json.loads(
            text, parse_float=unquoted_float, parse_int=lambda text: Unquoted(text, int(text))
        )
    except json.JSONDecodeError as error:
        placeholder = re.match(r"[A-Z$<{][A-Z0-9_${}<>]+(?![a-z])", text[error.pos :])
        if placeholder and error.msg == "Expecting value":
            may_be_secret = re.search(SECRET_NAME, text[max(error.pos - 100, 0) : error.pos])
            name = f"the value at column {error.colno}" if may_be_secret else placeholder[0][:60]
            message = f"not valid JSON: {name} looks like a template's placeholder"
            raise refusal("syntax", message, "replace it with a value", error.lineno) from None
        message = f"not valid JSON: {error.msg} at column {error.colno}"
        raise refusal("syntax", message, "check the quotes, commas and brackets up to there", error.lineno) from None
    except ValueError:
        raise refusal("syntax", "not valid JSON: a number is too long", "shorten it") from None
    return document


def _index(text: str) -> Document:
    """Record lines and repeated keys, and limit the depth. The standard parser does none of these."""
    document = Document(None)
    line = 1
    open_keys: list[list[str]] = []
    seen: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        if token[0] == "\n":
            line += 1
        elif token[0] in "[{":
            if len(seen) == MAX_DEPTH:
                raise too_complex(f"nests deeper than {MAX_DEPTH} levels")
            open_keys.append([])
            seen.append(set())
        elif token[0] in "]}":
            del open_keys[-1:], seen[-1:]
        elif token[2] and seen:
            name = token[1][1:-1]
            open_keys[-1] = [name[:200]]
            dotted = ".".join(key for level in open_keys for key in level)
            if name in seen[-1]:
                document.repeats.append((dotted, line))
            seen[-1].add(name)
            document.lines[dotted] = line
    return document
