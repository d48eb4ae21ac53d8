"""Hide the passwords that turn up in ordinary text, where no option's type marks them as secret."""

from __future__ import annotations

import re

MASK = "********"
#: The end of a name that usually has a secret as its value.
SECRET_NAME = r"(?i:pass(?:wd|word|phrase)|pwd|secret|token|(?:api|access|secret|private)[-_]?key)"
#: Group 1 is what comes before the password, in ``scheme://user:PASSWORD@host`` or ``?password=PASSWORD``.
_URL_PASSWORD = re.compile(
    r"(://(?:\$\{env:\w+\}|[^\s:/\[]){0,256}(?<!\$\{env):)(?!\d+[/?#,])([^\s\"]{1,2048})(?=@(?!sha256:))"
    rf"|([?&][\w-]{{0,32}}{SECRET_NAME}=)([^\s\"&#]+)"
)
_VARIABLE = re.compile(r"\$(\{[\w:]+\}|[A-Z_][A-Z0-9_]*|\(.*)")


def hide_url_passwords(text: str) -> str:
    """``text`` with the password of each URL masked. One that only names a variable stays."""

    def hide(match: re.Match[str]) -> str:
        before = match[1] or match[3]
        password = match[2] or match[4]
        return match[0] if _VARIABLE.fullmatch(password) else before + MASK

    return _URL_PASSWORD.sub(hide, text) if "://" in text else text


def hide_passwords(text: str) -> str:
    """For a user's malformed text: also mask whatever follows a name such as ``passwd``."""
    return re.sub(rf"({SECRET_NAME}[\"']?[\s:=]+).+", rf"\1{MASK}", hide_url_passwords(text), flags=re.DOTALL)
