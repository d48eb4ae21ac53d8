"""YAML. Building it from the parser's events gives us line numbers and a depth limit, and no tag can run code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from distcore.config.mappings import MAX_DEPTH, MAX_VALUES, Unquoted, is_null, too_complex
from distcore.resolve.syntax.document import Document, lines_with_odd_spaces, odd_space_error, refusal, scalar

_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}


def parse(text: str) -> Document:
    try:
        # The optional C parser speaks YAML 1.1, and refuses {time: 12:00:00}.
        return _Builder(YAML(typ="safe", pure=True).parse(text), lines_with_odd_spaces(text)).document()
    except (YAMLError, AssertionError, OverflowError, UnicodeError) as error:
        # The parser's own message quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "it cannot be read"
        problem = re.sub(r" '!.*", "", problem)  # the message for a bad tag quotes a value that starts with !
        hint = "indent with spaces, close each quote and bracket, and quote values that hold ': ' or '#'"
        raise refusal("syntax", f"not valid YAML: {problem}", hint, mark and mark.line + 1) from None


class _Builder:
    """Builds a Document from the parser's events."""

    def __init__(self, stream: Iterator[Any], odd_space_lines: set[int]) -> None:
        self._odd_space_lines = odd_space_lines
        self._events = stream
        self._anchors: dict[str, object] = {}
        self._merged = 0
        self._document = Document(None)

    def document(self) -> Document:
        for event in self._events:
            if not isinstance(event, events.NodeEvent):
                continue
            value = self._value(event, ())
            if not is_null(value):
                if self._document.written is not None:
                    raise refusal("syntax", "the file holds several YAML documents", "keep one", _line(event))
                self._document.written = value
        return self._document

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _value(self, event: Any, path: tuple[str, ...]) -> object:
        if len(path) > MAX_DEPTH:
            raise too_complex(f"nests deeper than {MAX_DEPTH} levels")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                hint = "define its anchor above, or quote a value that starts with *"
                message = "not valid YAML: an alias refers to no earlier anchor, or to one that contains it"
                raise refusal("syntax", message, hint, _line(event))
            return self._anchors[event.anchor]
        if event.tag is not None and event.tag not in _PLAIN_TAGS:
            hint = "write the value as plain data, or quote a value that starts with !"
            raise refusal("yaml-tag", "YAML tags are not read, since they can run code", hint, _line(event))
        value: object
        if isinstance(event, events.MappingStartEvent):
            value = self._mapping(path, is_flow=bool(event.flow_style))
        elif isinstance(event, events.SequenceStartEvent):
            items = enumerate(self._until(events.SequenceEndEvent))
            value = [self._value(item, (*path, str(index))) for index, item in items]
        elif _is_marked_as_text(event):
            value = event.value
        else:
            self._require_ordinary_spaces(event)
            value = scalar(event.value)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, path: tuple[str, ...], is_flow: bool) -> dict[str, object]:
        own: dict[str, object] = {}
        inherited: dict[str, object] = {}
        for key in self._until(events.MappingEndEvent):
            if not isinstance(key, events.ScalarEvent):
                hint = "a key is a word; if this is a template's placeholder, replace it with a value"
                raise refusal("syntax", "a key is a list, a mapping or an alias", hint, _line(key))
            self._require_ordinary_spaces(key)
            inner = (*path, key.value[:200])
            self._document.lines[".".join(inner)] = _line(key)
            value = self._value(next(self._events), inner)
            if value == Unquoted("", None) and is_flow and not key.style and re.search(r"[:=\s]", key.value):
                # In {passwd:hunter2} the whole entry is a key, which later messages would print.
                message = f"not valid YAML: the entry at column {key.start_mark.column + 1} has no value"
                raise refusal("syntax", message, "write it as key: value, with a space after the colon", _line(key))
            if key.value == "<<" and not key.style:
                parents = value if isinstance(value, list) else [value]
                for parent in parents:
                    if not isinstance(parent, dict):
                        raise refusal("syntax", "<< merges only mappings", "give it a mapping's alias", _line(key))
                    self._merged += len(parent) + len(inherited)
                    if self._merged > MAX_VALUES:
                        raise too_complex("expands to too many values")
                    inherited = parent | inherited
                continue
            if key.value in own:
                self._document.repeats.append((".".join(inner), _line(key)))
            own[key.value] = value
        return inherited | own

    def _require_ordinary_spaces(self, event: events.ScalarEvent) -> None:
        """YAML takes a non-breaking space for a letter, so a key that is indented with one leaves its section."""
        if _line(event) in self._odd_space_lines:
            raise odd_space_error(_line(event))


def _is_marked_as_text(event: events.ScalarEvent) -> bool:
    """Whether a scalar has the tag ``!!str``, or no tag and is quoted or a block."""
    if event.tag:
        return bool(event.tag.endswith("str"))
    return bool(event.style)


def _line(event: events.Event) -> int:
    return int(event.start_mark.line) + 1
