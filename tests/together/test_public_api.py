"""Programs are written against the names in public_api.txt, and plugins against the exported ones."""

import ast

import pytest
from public_api import FOLDERS, PINNED, ROOT, ancestry, exports, find, public_api, targets

import distcore
from distcore.interfaces.registry import get_registry

REWRITE = "python tests/helpers/public_api.py"
#: What the torch plugin exports for the other backends on PyTorch, each with an ``__all__`` of its own.
SHARED_SUBPACKAGES = ("distcore_torch.guards", "distcore_torch.checkpoint")


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned = set(PINNED.read_text().splitlines())
    current = set(public_api())
    assert pinned - current == set(), f"keep programs that use these working, or give an upgrade step; then: {REWRITE}"
    assert current - pinned == set(), f"if these deserve to be kept, run: {REWRITE}"


def test_the_pin_reaches_attributes_and_subpackages_and_repeats_no_override():
    names = [line.partition("(")[0] for line in public_api()]
    assert {"distcore.Engine.steps", "distcore.Strategy.plan", "distcore_torch.huggingface.pretrained"} <= set(names)
    assert len(names) == len(set(names))
    assert [name for name in names if name.endswith(".teardown")] == ["distcore.Strategy.teardown"]


def nodes_in(package):
    for path in sorted(FOLDERS[package].rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 1)}", node


def private_attributes(classes):
    """The private names that the classes define, in their bodies or on ``self``."""
    names = set()
    for cls in classes:
        names.update(name for statement in cls.body for name in targets(statement))
        assigned = [name for node in ast.walk(cls) for name in targets(node)]
        names.update(name.removeprefix("self.") for name in assigned if name.startswith("self."))
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def exported_classes(package):
    """The package's exported classes, and their bases."""
    for name in exports(package):
        definition = find(package, name)
        if isinstance(definition.node, ast.ClassDef):
            yield from (cls.node for cls in ancestry(definition))


def names_used(node):
    """The module and the name in ``from module import name``, ``import module`` or ``module.name``."""
    if isinstance(node, ast.ImportFrom):
        return [(node.module or "", alias.name) for alias in node.names]
    if isinstance(node, ast.Import):
        return [(alias.name, None) for alias in node.names]
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return [(node.value.id, node.attr)]
    return []


@pytest.mark.parametrize("plugin", list(FOLDERS)[1:])
def test_plugins_use_only_public_names(plugin):
    project = (FOLDERS[plugin].parent / "pyproject.toml").read_text()
    declared = [package for package in FOLDERS if f'"{package.replace("_", "-")}>=' in project]
    # Without types, an attribute is known by its name: another package defines it, and this one does not.
    theirs = private_attributes(cls for package in declared for cls in exported_classes(package))
    foreign = theirs - private_attributes(node for _, node in nodes_in(plugin) if isinstance(node, ast.ClassDef))
    problems = []
    for place, node in nodes_in(plugin):
        # An "internals" module holds a framework's private names, which may happen to equal ours.
        if isinstance(node, ast.Attribute) and node.attr in foreign and "internals" not in place:
            problems.append(f"{place} uses {ast.unparse(node)}, which is private to another package")
        for module, name in names_used(node):
            package = module.partition(".")[0]
            if package == plugin or package not in FOLDERS:
                continue
            if package not in declared:
                problems.append(f"{place} uses {package}, which the plugin does not declare")
            elif module not in (package, *SHARED_SUBPACKAGES):
                problems.append(f"{place} reaches into {module}")
            elif name is not None and name not in exports(module):
                problems.append(f"{place} uses {module}.{name}, which is not exported")
    assert not problems, "\n".join(problems)


def test_every_distribution_has_the_cores_version():
    assert {plugin.version for plugin in get_registry().plugins} == {distcore.__version__}
    assert f'version = "{distcore.__version__}"' in (ROOT / "pyproject.toml").read_text()
