"""Recognise credentials by their names and shapes, where no ``Secret`` type marks them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from distcore.config.secret import REFERENCE
from distcore.redact import MASK, hide_url_passwords

#: Names that can only be a credential's. ``pad_token`` and ``sort_key`` are not among them.
_CERTAIN_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|(api|secret|access|private)[_-]?key|(^|access|auth|api|hf|hub)[_-]?token)$", re.I
)
#: Masking too much does no harm in a record, so records use this wider pattern.
_LIKELY_NAME = re.compile(rf"{_CERTAIN_NAME.pattern}|(token|credentials?|[_-]key|(^|[_-])(pass|pwd?|auth|pat))$", re.I)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?(?:=|: ?))""")
_FLAG_AND_SPACE = re.compile(r"(?<!\S)(--[\w.-]+)( +)")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|[^\s&;,}]+""")
#: The tokens of AWS, Hugging Face, GitHub, GitLab and Slack, and API keys that start with sk-.
_KNOWN_TOKEN = re.compile(
    r"\b(A[KS]IA[0-9A-Z]{16}|(hf|gh[opsu])_[A-Za-z0-9]{30,}|github_pat_\w{30,}|(glpat|xox[bp])-[\w-]{20,}"
    r"|sk-(?=[\w-]{0,80}[A-Z])[\w-]{32,})"
)

_FILE_NAME = re.compile(
    r"(.*\.)?env|\.env[._-].*|\.envrc|[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|dockercfg|s3cfg|boto|htpasswd)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|kubeconfig.*|kaggle\.json|.*\.(pem|key|p12|pfx|jks|ppk|keytab)"
    r"|(.*[._-])?(secrets?|credentials?|token|api[_-]?keys?|passwords?)(\.(json|ya?ml|toml|ini|cfg|txt|csv))?"
    r"|(client[_-]secret|.*service[_-]?account).*\.json",
    re.I,
)
_FOLDERS = {".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh"}
_EXAMPLE_SUFFIXES = (".example", ".sample", ".template")
_FILE_CONTENT = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----|aws_secret_access_key\W+[\w/+]{40}", re.I)
_SOURCE_SUFFIXES = (".py", ".sh")
_LARGEST_CREDENTIAL_FILE = 64 * 1024


def is_credential_path(path: str) -> bool:
    *folders, name = path.split("/")
    is_match = _FILE_NAME.fullmatch(name) and not name.endswith((*_EXAMPLE_SUFFIXES, *_SOURCE_SUFFIXES))
    return bool(is_match or _FOLDERS.intersection(folders))


def is_credential_content(path: str, content: bytes) -> bool:
    """Source files never count, since the job could not run without them."""
    if path.endswith(_SOURCE_SUFFIXES) or len(content) > _LARGEST_CREDENTIAL_FILE:
        return False
    text = content.decode(errors="replace")
    return bool(_FILE_CONTENT.search(text) or _KNOWN_TOKEN.search(text))


def literal_credentials(key: str, value: object) -> Iterator[str]:
    """The dotted keys under ``value`` that hold a credential itself rather than a reference to a variable."""
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from literal_credentials(f"{key}.{name}", item)
    elif (_is_literal(value) and _CERTAIN_NAME.search(key.rpartition(".")[2])) or _has_url_password(value):
        yield key


def redact(value: object, name: str = "") -> object:
    """A copy of JSON data in which whatever may be a credential is masked."""
    if isinstance(value, Mapping):
        # A variable may be written as {"name": ..., "value": ...}.
        variable = str(value.get("name", ""))
        return {key: redact(item, variable if key == "value" else str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return redact_words(value)
    if _is_literal(value) and _LIKELY_NAME.search(name):
        return MASK
    return _redact_text(value) if isinstance(value, str) else value


def redact_words(words: Sequence[object]) -> list[object]:
    """Redact a command, in which a flag such as ``--token`` is the name of the word that follows it."""
    flags = [word if isinstance(word, str) and re.fullmatch(r"-[\w.-]+", word) else "" for word in words]
    return [redact(word, flag) for word, flag in zip(words, ["", *flags], strict=False)]


def _has_url_password(value: object) -> bool:
    return isinstance(value, str) and hide_url_passwords(value) != value


def _is_literal(value: object) -> bool:
    return not (value is None or value == "" or isinstance(value, bool) or REFERENCE.fullmatch(str(value)))


def _redact_text(text: str) -> str:
    if (whole := _ASSIGNMENT.match(text)) and whole[2] == "=" and _LIKELY_NAME.search(whole[1]):
        return text if REFERENCE.fullmatch(text[whole.end() :]) else whole[0] + MASK  # its value may hold spaces
    text = _KNOWN_TOKEN.sub(MASK, hide_url_passwords(text))
    for pattern in (_ASSIGNMENT, _FLAG_AND_SPACE):
        for match in reversed(list(pattern.finditer(text))):
            if _LIKELY_NAME.search(match[1]) and (value := _VALUE.match(text, match.end())):
                text = text[: value.start()] + MASK + text[value.end() :]
    return text
