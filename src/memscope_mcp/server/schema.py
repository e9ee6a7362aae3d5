"""A tool's arguments as JSON Schema, in the flat form that every client takes: no references and no unions."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from memscope_mcp.arguments import Arguments
from memscope_mcp.server.tools.tool import Tool


class _WithoutNulls(GenerateJsonSchema):
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])


def listing(tool: Tool[Any]) -> dict[str, Any]:
    """Return a tool's row in the reply to `tools/list`."""
    row = {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": input_schema(tool.arguments),
        "annotations": {
            "readOnlyHint": tool.read_only,
            "destructiveHint": tool.destructive,
            "idempotentHint": tool.idempotent,
            "openWorldHint": tool.runs_lua,  # a script can reach files, programs and plugins
        },
    }
    if tool.output_schema:
        row["outputSchema"] = tool.output_schema
    return row


def input_schema(model: type[Arguments]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_WithoutNulls)
    return _flattened(schema, schema.pop("$defs", {}))


def _flattened(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Put each definition where it is used, and leave out what only a programmer needs."""
    schema = {key: value for key, value in schema.items() if key != "title" and value is not None}
    if reference := schema.pop("$ref", None):
        return {**_flattened(definitions[reference.rpartition("/")[2]], definitions), **schema}
    if "items" in schema:
        schema["items"] = _flattened(schema["items"], definitions)
    if "properties" in schema:
        schema.pop("description", None)  # the model's docstring
        schema["properties"] = {name: _flattened(inner, definitions) for name, inner in schema["properties"].items()}
    return schema
