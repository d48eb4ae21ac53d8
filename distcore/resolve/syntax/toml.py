"""TOML. The parser refuses repeated keys itself."""

from __future__ import annotations

import re
import sys

from distcore.config.mappings import MAX_DEPTH, too_complex
from distcore.resolve.syntax.document import Document, refusal, unquoted_float

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def parse(text: str) -> Document:
    lines = {}
    table = ""
    for number, line in enumerate(text.split("\n"), 1):
        match = re.match(r"""(\[*)([\w."' -]+)[\]=]""", line.lstrip())
        if match:
            key = re.sub(r"""["' ]""", "", match[2])
            if key.count(".") > MAX_DEPTH:
                raise too_complex(f"nests deeper than {MAX_DEPTH} levels")
            is_table_header = bool(match[1])
            if is_table_header:
                lines[key] = number
                table = f"{key[:200]}."
            else:
                lines[table + key] = number
    try:
        return Document(tomllib.loads(text, parse_float=unquoted_float) or None, lines)
    except RecursionError:
        raise too_complex(f"nests deeper than {MAX_DEPTH} levels") from None
    except ValueError as error:
        place = re.search(r"line (\d+)", str(error))
        number = int(place[1]) if place else text.rstrip().count("\n") + 1
        raise refusal("syntax", f"not valid TOML: {error}", "quote text, and give each key once", number) from None
