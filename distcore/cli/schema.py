"""distcore schema"""

from __future__ import annotations

from typing import Any

import click

from distcore.cli.shared import json_flag, print_json
from distcore.config.job import Config
from distcore.config.section import Section
from distcore.interfaces.first_party import first_party
from distcore.interfaces.registry import get_registry


@click.command("schema")
@json_flag
def command(as_json: bool) -> None:
    """Print the JSON Schema of a config, with the installed plugins' sections, for editors."""
    registry = get_registry()
    schema = _describe(Config())
    definitions: dict[str, Any] = {}
    properties = schema["properties"]
    properties["parallel"]["properties"]["optimizer_shard"] = {"type": "boolean", "description": "true: zero_stage 1."}
    properties |= {name: {"type": ["object", "null"]} for name in first_party()}
    for owner in (*registry.classes("strategies"), *registry.classes("targets")):
        section = {"type": "object", "additionalProperties": False}
        if owner.Options is not None:
            section = owner.Options.model_json_schema(ref_template=f"#/$defs/{owner.name}.{{model}}")
            definitions |= {f"{owner.name}.{name}": model for name, model in section.pop("$defs", {}).items()}
        properties[owner.name] = section | {"type": ["object", "null"]}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "distcore config"}
    print_json(header | schema | {"$defs": definitions})


def _describe(section: Section) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for key in section._keys.values():
        value = (
            _describe(key.default)
            if isinstance(key.default, Section)
            else {"anyOf": [key.kind.schema, {"type": "null"}]}
        )
        properties |= {name: value | {"description": key.doc} for name in (key.name, key.alias) if name}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
