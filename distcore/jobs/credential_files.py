"""Recognise the files of a project that are credentials, or that have one written in them."""

from __future__ import annotations

import re

from distcore.jobs.credentials import KNOWN_TOKENS, is_certain_name, is_credential, looks_random
from distcore.redact import hide_url_passwords

_FILE_NAME = re.compile(
    r"(.*\.)?env|\.env[._-].*|\.envrc|[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|dockercfg|s3cfg|boto|htpasswd)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|kubeconfig.*|kaggle\.json|.*\.(pem|key|p12|pfx|jks|ppk|keytab)"
    r"|(.*[._-])?(secrets?|credentials?|token|api[_-]?keys?|passwords?)(\.(json|ya?ml|toml|ini|cfg|txt|csv))?"
    r"|(client[_-]secret|.*service[_-]?account).*\.json",
    re.I,
)
_FOLDERS = {".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh"}
_EXAMPLE_SUFFIXES = (".example", ".sample", ".template")
#: A job cannot run without these, so they are never just left out.
SOURCE_SUFFIXES = (".py", ".sh")
#: In the first kind of file, only text in quotes is a value.
_QUOTING_SUFFIXES = (".py", ".ipynb", ".json", ".toml")
_PLAIN_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".yaml", ".yml", ".ini", ".cfg", ".conf")

_AWS_SECRET = re.compile(r"aws_secret_access_key\W+[\w/+]{40}")
#: The end of a name, up to its value, as in ``token = ``, ``password": ``, ``KEY"] = `` or ``--token ``.
_NAME_ENDINGS = [
    re.compile(rf"""{ending}(?=(?P<gap>["']?\]?(?:: str)?[ \t]*[:=][ \t]*| +))""")
    for ending in ("passw(?:or)?d", "passphrase", "secret", "token", "key")
]
_NAME = re.compile(r"[\w.-]+$")
_VALUE = re.compile(r"""(?P<quote>["'])(?P<quoted>[^\s"']{6,512})(?P=quote)|(?P<plain>[^\s"',;}]{6,512})""")
#: What examples and code have in place of a value, including the name of the variable that holds it.
_PLACEHOLDER = re.compile(
    r"[$<{%@!*&].*|\d+|[A-Z_]*(TOKEN|KEY|SECRET|PASSWORD)|(?i:.*(your|xxxx|\*\*\*|\.\.\.|\ufffd|changeme|placeholder).*"
    r"|([a-z]+[_-])*(token|key|secret|password))"
)

_URL_PLACEHOLDER = re.compile(r":((my|your)?[_-]?(pass(wd|word)?|pwd?|token|secret)|\*+|%s)@|@/", re.I)


def is_credential_path(path: str) -> bool:
    """Whether a file has the name of a credential, or is in a folder of them."""
    *folders, name = path.split("/")
    is_match = _FILE_NAME.fullmatch(name) and not name.endswith((*_EXAMPLE_SUFFIXES, *SOURCE_SUFFIXES))
    return bool(is_match or _FOLDERS.intersection(folders))


def line_with_token(text: str) -> int | None:
    """The number of a line that has a private key, or a token of a well-known shape."""
    for token in KNOWN_TOKENS:
        for match in token.finditer(text):
            if "xxxxxxxx" not in match[0].lower():
                return _line_at(text, match.start())
    lowered = text.lower()
    aws_secret = _AWS_SECRET.search(lowered)
    return _line_at(lowered, aws_secret.start()) if aws_secret else None


def line_with_password(path: str, text: str) -> int | None:
    """The number of a line of code or config that gives a value to a name such as ``password``, or has one in a URL."""
    if not path.endswith((*_QUOTING_SUFFIXES, *_PLAIN_SUFFIXES)):
        return None
    if path.endswith(".ipynb"):
        text = text.replace('\\"', '"')
    needs_quotes = path.endswith(_QUOTING_SUFFIXES)
    lowered = text.lower()
    for ending in _NAME_ENDINGS:
        for match in ending.finditer(lowered):
            if _is_assignment_of_credential(text, match, needs_quotes):
                return _line_at(text, match.start())
    for url in re.finditer(r"://[^\s\"'{}<>]+", text):
        if hide_url_passwords(url[0]) != url[0] and not _URL_PLACEHOLDER.search(url[0]):
            return _line_at(text, url.start())
    return None


def _is_assignment_of_credential(text: str, ending: re.Match[str], needs_quotes: bool) -> bool:
    found = _VALUE.match(text, ending.end("gap"))
    if found is None or (needs_quotes and not found["quoted"]):
        return False
    value = found["quoted"] or found["plain"]
    name = _NAME.search(text[max(ending.start() - 60, 0) : ending.end()])
    if name is None or (ending["gap"].isspace() and not name[0].startswith("--")):
        return False
    # In code, a token is far more often a piece of text than a credential.
    is_clear = is_certain_name(name[0]) or (looks_random(value) and name[0].lower().endswith("token"))
    is_login = text.endswith("login(", 0, ending.start()) and looks_random(value)  # wandb.login(key="...")
    return (is_clear or is_login) and is_credential(name[0], value) and not _PLACEHOLDER.fullmatch(value)


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
