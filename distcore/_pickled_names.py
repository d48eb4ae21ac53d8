"""The module names that stored pickles refer to.

A custom Unpickler could not replace these aliases, since users' own ``torch.save`` files hold Plans too.
"""

import sys

_MODULE_BY_PICKLED_NAME = {
    "batch": "config.batch",
    "environment": "cluster.environment",
    "launchers": "cluster.builtin",
    "layout": "plan.layout",
    "network": "cluster.network",
    "parallel": "config.parallel",
    "secret": "config.secret",
    "target": "interfaces.target",
}


def add_pickled_names() -> None:
    """Make each old name importable. ``import distcore`` has loaded the modules by now, so this costs nothing."""
    for pickled, current in _MODULE_BY_PICKLED_NAME.items():
        sys.modules[f"distcore.{pickled}"] = sys.modules[f"distcore.{current}"]
