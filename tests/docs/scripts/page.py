"""Runs a page's Python block, as printed, among the names that the calling script has defined."""

import re
import sys
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"


def run(page, number):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    exec(compile(blocks[number], f"{page}, block {number}", "exec"), sys._getframe(1).f_globals)
    print(f"ran {page} {number}")
    return sys._getframe(1).f_globals
