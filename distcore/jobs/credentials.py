"""Recognise credentials in a job's arguments and config by their names and shapes, where no ``Secret`` type marks them.

One walk serves both uses: ``submit`` refuses what it finds, and the job's record masks it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distcore.redact import MASK, hide_url_passwords

#: The tokens of AWS, Hugging Face, GitHub, GitLab, Slack, Google and W&B, and API keys that start with sk-. Each
#: pattern starts with plain text, which makes a search of a whole project quick.
KNOWN_TOKENS = [
    re.compile(pattern)
    for pattern in (
        r"AKIA(?<![A-Z0-9]AKIA)[0-9A-Z]{16}\b",
        r"ASIA(?<![A-Z0-9]ASIA)[0-9A-Z]{16}\b",
        r"hf_[A-Za-z0-9]{30,}",
        r"gh[opsu]_[A-Za-z0-9]{30,}",
        r"github_pat_\w{30,}",
        r"glpat-[\w-]{20,}",
        r"xox[bp]-[\w-]{20,}",
        r"AIza(?<!\wAIza)[\w-]{35}(?![\w+/-])",
        r"wandb_v1_\w{30,}",
        r"sk-(?<![\w-]sk-)(?=[\w-]{0,80}[A-Z])[\w-]{32,}",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----",
    )
]

_SERVICES = "wandb|hf|hub|openai|anthropic|comet|neptune|mlflow|clearml|aws|s3|azure|gcs|github|gitlab|slack|db"
_PASSWORD_NAME = re.compile(r"(passw(or)?d|passphrase)$", re.I)
_CERTAIN_NAME = re.compile(
    rf"{_PASSWORD_NAME.pattern}|(secret|(api|secret|access|private|account|license)[_.-]?key"
    rf"|(access|auth|api|bearer|session)[_.-]?token|(^|[_.-])({_SERVICES})[_.-]?(key|token|pass|pwd?|pat))$",
    re.I,
)
#: Any other token is taken for a credential too, except those of a tokenizer and counts of tokens.
_TOKEN_NAME = re.compile(r"token$", re.I)
_VOCABULARY_NAME = re.compile(
    r"(^|[_.-])(pad|eos|bos|eot|eod|unk|sep|cls|mask|special|start|end|stop|blank|null|image|video|audio|placeholder"
    r"|initializer|trigger|instance|class|delimiter|prefix|suffix|next|first|last|max|min|num|n|per)[_-]?token$",
    re.I,
)
#: These name a credential only if the value looks random, as ``--sort-key length`` does not.
_POSSIBLE_NAME = re.compile(r"(token|credentials?|(^|[_.-])(key|pass|pwd?|auth|pat))$", re.I)
_RANDOM_TEXT = re.compile(r"(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{20,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-")
#: Nothing, a switch, the next flag, a shell's or a config's reference, or a special token such as ``<pad>``.
_NOT_A_VALUE = re.compile(
    r"|(?i:true|false|none|null|yes|no|[01])|--.*|\$(\{.*\}|\(.*|[A-Z_][A-Z0-9_]*)|`.*|<.*>|\[.*\]"
)
#: A key of AWS has 40 characters, and may start with a slash.
_PATH = re.compile(r"(?![A-Za-z0-9/+]{40}$)(~|\.{1,2})?/.*")

_FLAG = re.compile(r"-[\w.-]+")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?(?:=|: ?))""")
_FLAG_AND_SPACE = re.compile(r"(?<!\S)(--[\w.-]+)( +)")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|\$\{[^}]*\}|[^\s&;,}]+""")

#: Given a name and its value, whether the value is to be masked.
_Rule = Callable[[str, str], bool]


def is_certain_name(name: str) -> bool:
    """Whether only a credential can have this name."""
    return bool(_CERTAIN_NAME.search(name))


def looks_random(value: str) -> bool:
    return bool(_RANDOM_TEXT.search(value))


def is_credential(name: str, value: str) -> bool:
    """Whether ``value``, under this name, is a credential itself rather than a setting or a reference to one."""
    if _NOT_A_VALUE.fullmatch(value):
        return False
    if _PASSWORD_NAME.search(name):
        return True
    if _PATH.fullmatch(value):
        return False
    if is_certain_name(name):
        return True
    if _TOKEN_NAME.search(name) and not _VOCABULARY_NAME.search(name):
        return True
    return bool(_POSSIBLE_NAME.search(name)) and looks_random(value)


def _may_be_credential(name: str, value: str) -> bool:
    """Masking too much does no harm in a record."""
    return is_credential(name, value) or bool(_POSSIBLE_NAME.search(name) and not _NOT_A_VALUE.fullmatch(value))


def redact(value: object) -> Any:
    """A copy of JSON data, or of a command's words, in which whatever may be a credential is masked."""
    return _masked(value, "", _may_be_credential)


def keys_with_credentials(key: str, value: object) -> list[str]:
    """The dotted keys in a config's section ``key`` that hold a credential."""
    return _differences(key, value, _masked(value, key, is_credential))


def arguments_with_credentials(words: Sequence[str]) -> list[str]:
    """Each argument that holds a credential, named by its flag or else by its position."""
    names = []
    for index, masked in enumerate(_masked_words(words, is_credential)):
        if masked == words[index]:
            continue
        assigned, equals, _ = str(masked).partition("=")
        if equals and re.fullmatch(r"[\w.+-]+", assigned):
            names.append(assigned)
        elif index and _FLAG.fullmatch(words[index - 1]):
            names.append(words[index - 1])
        else:
            names.append(f"argument {index + 1}")
    return names


def _differences(key: str, value: object, masked: object) -> list[str]:
    if isinstance(value, Mapping) and isinstance(masked, Mapping):
        return [found for name in value for found in _differences(f"{key}.{name}", value[name], masked[name])]
    if isinstance(value, list | tuple) and isinstance(masked, list):
        return [found for n, item in enumerate(value) for found in _differences(f"{key}.{n}", item, masked[n])]
    is_same = masked is value or masked == value
    return [] if is_same else [key]


def _masked(value: object, name: str, rule: _Rule) -> object:
    if isinstance(value, Mapping):
        # A variable may be written as {"name": ..., "value": ...}, and wandb.key as {"wandb": {"key": ...}}.
        variable = str(value.get("name", ""))
        return {
            key: _masked(item, variable if key == "value" else f"{name}.{key}", rule) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return _masked_words(value, rule)
    if rule(name, str(value)):
        return MASK
    return _masked_text(value, rule) if isinstance(value, str) else value


def _masked_words(words: Sequence[object], rule: _Rule) -> list[object]:
    """In a command, a flag such as ``--token`` is the name of the word that follows it."""
    flags = [word if isinstance(word, str) and _FLAG.fullmatch(word) else "" for word in words]
    return [_masked(word, flag, rule) for word, flag in zip(words, ["", *flags], strict=False)]


def _masked_text(text: str, rule: _Rule) -> str:
    whole = _ASSIGNMENT.match(text)
    if whole and whole[2] == "=" and rule(whole[1], text[whole.end() :].strip("\"'")):
        return whole[0] + MASK  # its value may hold spaces
    text = hide_url_passwords(text)
    for token in KNOWN_TOKENS:
        text = token.sub(MASK, text)
    for pattern in (_ASSIGNMENT, _FLAG_AND_SPACE):
        for match in reversed(list(pattern.finditer(text))):
            value = _VALUE.match(text, match.end())
            if value and rule(match[1], value[0].strip("\"'")):
                text = text[: value.start()] + MASK + text[value.end() :]
    return text
