"""The contract of a Format."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import distcore
from distcore.api import examine
from distcore.config.mappings import look_up
from distcore.testing.support import installed, touching_nothing

_WRONG_VALUES: tuple[object, ...] = (None, "text", -1, 0, 1.5, True, [], [[]], {}, {"key": {}})


def _with_wrong_types(data: Mapping[str, object]) -> Iterator[dict[str, object]]:
    """``data`` with one value at a time replaced by one of another type."""
    for key, value in data.items():
        for wrong in (*_WRONG_VALUES, *(_with_wrong_types(value) if isinstance(value, Mapping) else ())):
            yield {**data, key: wrong}


class FormatSuite:
    """The contract of another tool's config file: only its own files are recognised, and no wrong type crashes it."""

    #: The format's name.
    name: ClassVar[str]
    #: A valid file's content.
    sample: ClassVar[Mapping[str, object]]
    #: Some of the dotted keys that it translates to.
    expected: ClassVar[Mapping[str, object]]

    def test_is_found_through_its_entry_point(self) -> None:
        assert installed("formats", self.name)().recognises(self.sample)

    def test_does_not_claim_other_files(self) -> None:
        ours = {"parallel": {"zero_stage": 1}, "batch": {"micro_size": 2}, "precision": "bf16", "gradient_clipping": 1}
        for data in ({}, ours, {"gradient_clipping": 1}, {"name": "package", "version": "1.0"}):
            assert not installed("formats", self.name)().recognises(data)

    def test_translates_the_sample_from_a_file(self, tmp_path: Path) -> None:
        (tmp_path / "sample").write_text(json.dumps(self.sample))
        values = examine([tmp_path / "sample"], {}).require_plan().config.to_dict()
        assert self.expected
        assert {key: look_up(values, key) for key in self.expected} == self.expected

    def test_read_touches_nothing(self) -> None:
        format_ = installed("formats", self.name)()
        data = copy.deepcopy(dict(self.sample))
        with touching_nothing():
            format_.read(data)
        assert data == self.sample

    def test_a_value_of_the_wrong_type_never_crashes_it(self) -> None:
        for data in _with_wrong_types(self.sample):
            assert [finding for finding in distcore.check(data) if finding.code == "plugin-failed"] == [], data
