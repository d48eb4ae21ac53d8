"""Resume each checkpoint that commit ce69eab wrote. argv names the folder for results, and one to work in."""

import sys
from functools import partial
from pathlib import Path

import toy
from version_2_job import JOBS, resume

FIXTURES = Path(__file__).parents[1] / "released" / "version-2"

toy.report({name: partial(resume, "torch", name, FIXTURES, Path(sys.argv[2])) for name in JOBS["torch"]})
