"""Contract suites. Subclass one under a name that starts with ``Test``, and set its attributes.

The tests marked ``framework`` need the backend's framework; the rest must pass without it.
"""

import pytest

pytest.register_assert_rewrite(
    "distcore.testing.backends", "distcore.testing.clusters", "distcore.testing.engines", "distcore.testing.formats"
)

from distcore.testing.backends import ParallelConfigSuite, StrategySuite  # noqa: E402
from distcore.testing.clusters import EnvironmentSuite, TargetSuite  # noqa: E402
from distcore.testing.engines import EngineSuite  # noqa: E402
from distcore.testing.formats import FormatSuite  # noqa: E402
from distcore.testing.weights import weight_difference  # noqa: E402

__all__ = [
    "EngineSuite",
    "EnvironmentSuite",
    "FormatSuite",
    "ParallelConfigSuite",
    "StrategySuite",
    "TargetSuite",
    "weight_difference",
]
