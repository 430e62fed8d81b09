"""The methods, described as an OpenRPC document."""

from collections.abc import Sequence
from typing import Any

from msgspec import json

from map_schemas import __version__
from map_schemas.method import Method


def describe(methods: Sequence[Method[Any, Any]]) -> dict[str, Any]:
    kinds = [kind for method in methods for kind in (method.params, method.result)]
    references, schemas = json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    described = []
    for method, params, result in zip(methods, references[::2], references[1::2], strict=True):
        fields = schemas[params["$ref"].rpartition("/")[2]] if "$ref" in params else params
        required = fields.get("required", ())
        described.append(
            {
                "name": method.name,
                "summary": method.summary,
                "paramStructure": "by-name",
                "params": [
                    {"name": name, "required": name in required, "schema": schema}
                    for name, schema in sorted(fields.get("properties", {}).items(), key=lambda p: p[0] not in required)
                ],
                "result": {"name": "result", "schema": result},
                "x-needs": method.needs.name,
            }
        )
    return {
        "openrpc": "1.3.2",
        "info": {"title": "mapnode", "version": __version__},
        "methods": described,
        "components": {"schemas": schemas},
    }
