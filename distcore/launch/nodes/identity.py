"""Tell whether two launchers that have no job id were given the same command.

Each word is sent as digests, since it may hold a secret. A word may rightly differ by node, as ``--shard=3`` does on
node 3, so it also has a digest for each form of it with the node's own number, name or address blanked out.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Sequence

from distcore.launch.model import Script

#: For each word of a command, the digests of its forms.
Fingerprint = list[list[str]]

#: These keep the message small. Later arguments are joined into one word.
_MAX_WORDS = 500
_MAX_FORMS = 8
_SCRIPT_BYTES_COMPARED = 1 << 20


def fingerprint(script: Script, node_rank: int, own_names: Iterable[str]) -> Fingerprint:
    """``own_names`` are this node's host names and addresses."""
    names = sorted(filter(None, own_names), key=len, reverse=True)
    own_name = re.compile("|".join(rf"(?<![\w.]){re.escape(name)}(?!\w)" for name in names) or "(?!)")
    own_number = re.compile(rf"(?<![\d.])(?<!\de-)0*{node_rank}(?!\d|\.\d|e-\d)")  # not a part of 0.1 or 1e-3
    words = list(script.arguments[:_MAX_WORDS])
    rest = script.arguments[_MAX_WORDS:]
    if rest:
        words.append("\0".join(rest))
    forms = [_forms_of_script(script)]
    for word in words:
        numbered = [f"{word[: found.start()]}\0{word[found.end() :]}" for found in own_number.finditer(word)]
        forms.append([word, own_name.sub("\1", word), own_number.sub("\0", word), *numbered[:_MAX_FORMS]])
    return [sorted({_digest(form) for form in word}) for word in forms]


def first_difference(ours: Fingerprint, theirs: Sequence[Sequence[str]]) -> str | None:
    """Name the first thing in which two commands differ, or return None."""
    for position, (our_forms, their_forms) in enumerate(zip(ours, theirs, strict=False)):
        if set(our_forms).isdisjoint(their_forms):
            return f"the script's argument {position}" if position else "the script"
    return None if len(ours) == len(theirs) else "the number of the script's arguments"


def _forms_of_script(script: Script) -> list[str]:
    """Nodes may keep the same file in different folders."""
    try:
        with open(script.target, "rb") as file:
            content = file.read(_SCRIPT_BYTES_COMPARED) if file.seekable() else b""
    except OSError:  # a module, or a program on PATH
        return [script.target]
    return [script.target, f"{os.path.basename(script.target)}\0{hashlib.sha256(content).hexdigest()}"]


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
