"""Write and read manifests as the YAML that kubectl understands."""

from __future__ import annotations

import io
import json
import re

from ruamel.yaml import YAML
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from distcore_kubeflow.template import Resource


class _Representer(SafeRepresenter):
    """Quotes all text except plain words, since kubectl reads YAML 1.1, in which ``no`` and ``1_0`` are not text."""

    def represent_text(self, text: str) -> ScalarNode:
        is_word = re.fullmatch(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][\w./-]*", text, re.I | re.A)
        quote = "'" if text.isascii() and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_word else quote)


_Representer.add_representer(str, _Representer.represent_text)


def to_yaml(manifest: Resource) -> str:
    yaml = YAML(typ="safe", pure=True)
    stream = io.StringIO()
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 2**30
    yaml.allow_unicode = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(json.loads(json.dumps(manifest)), stream)  # the copy shares no parts, which YAML would write as aliases
    return stream.getvalue()


def from_yaml(text: str) -> Resource:
    return dict(YAML(typ="safe", pure=True).load(text))
