"""Checks requests and replies against Microsoft's OpenAPI files.

Stricter than a JSON Schema validator: it follows discriminators and refuses unknown fields,
because Fabric ignores a misplaced field without a word.
"""

import json
import re
import uuid
from functools import cache
from pathlib import Path

TYPES = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
}


@cache
def _load(path):
    return json.loads(path.read_text("utf-8-sig"))


def _resolve(schema, file):
    while "$ref" in schema:
        target, _, pointer = schema["$ref"].partition("#")
        file = (file.parent / target).resolve() if target else file
        schema = _load(file)
        for part in pointer.strip("/").split("/"):
            schema = schema[part]
    return schema, file


def _with_parents(schema, file):
    schema, file = _resolve(schema, file)
    parents = [
        found
        for part in schema.get("allOf", ())
        for found in _with_parents(part, file)
    ]
    return [*parents, (schema, file)]


def faults(value, schema, file, where="body"):
    schema, file = _resolve(schema, file)
    if (field := schema.get("discriminator")) and isinstance(value, dict):
        for child in _load(file)["definitions"].values():
            named = child.get("x-ms-discriminator-value") == value.get(field)
            if named and any(
                part is schema for part, _ in _with_parents(child, file)
            ):
                schema = child
    parts = _with_parents(schema, file)
    fields = {
        n: (s, f)
        for part, f in parts
        for n, s in part.get("properties", {}).items()
    }
    kind = schema.get("type")
    if (kind in TYPES and not isinstance(value, TYPES[kind])) or (
        fields and not isinstance(value, dict)
    ):
        yield f"{where} is not of type {kind}"
    elif value not in schema.get("enum", [value]):
        yield f"{where} is not one of {schema['enum']}"
    elif schema.get("format") == "uuid" and not _is_uuid(value):
        yield f"{where} is not a GUID"
    elif kind == "array":
        for item in value:
            yield from faults(item, schema["items"], file, f"{where}[]")
    elif fields:
        required = {
            name for part, _ in parts for name in part.get("required", ())
        }
        yield from (f"{where} lacks {name}" for name in required - value.keys())
        yield from (
            f"{where} has unknown {name}"
            for name in value.keys() - fields.keys()
        )
        for name in value.keys() & fields.keys():
            if value[name] is not None:  # Microsoft's own examples hold nulls
                yield from faults(value[name], *fields[name], f"{where}.{name}")


def _is_uuid(text):
    try:
        return bool(uuid.UUID(text))
    except ValueError:
        return False


class Spec:
    def __init__(self, folder):
        self.operations = []
        items = (
            "notebook",
            "sparkjobdefinition",
            "dataPipeline",
            "dataflow",
            "sqlEndpoint",
        )
        for name in (*items, "lakehouse", "platform"):
            file = (Path(folder) / name / "swagger.json").resolve()
            paths = _load(file)["paths"] | _load(file).get("x-ms-paths", {})
            for template, methods in paths.items():
                path, _, fixed = template.partition("?")
                pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", path)
                self.operations += [
                    (m.upper(), pattern, fixed, op, file)
                    for m, op in methods.items()
                ]

    def check(self, method, path, query, body, status, reply):
        """Everything that is wrong with one exchange."""
        given = {f"{name}={value}" for name, value in query.items()}
        for known, pattern, fixed, operation, file in self.operations:
            found = re.fullmatch(pattern, path)
            if found and known == method and (not fixed or fixed in given):
                return list(
                    _check(
                        operation,
                        file,
                        found.groupdict(),
                        query,
                        body,
                        status,
                        reply,
                    )
                )
        return [f"no such operation, with {query}"]


def _check(operation, file, in_path, query, body, status, reply):
    declared = [
        _resolve(parameter, file)[0]
        for parameter in operation.get("parameters", ())
    ]
    yield from (
        f"unknown query {name}"
        for name in query.keys() - {p["name"] for p in declared}
    )
    for parameter in declared:
        name = parameter["name"]
        value = {
            "path": in_path.get(name),
            "query": query.get(name),
            "body": body,
        }.get(parameter["in"])
        if value is None:
            yield from [f"{name} is required"] * parameter.get(
                "required", False
            )
        elif parameter["in"] == "body" or parameter.get("type") == "string":
            yield from faults(
                value, parameter.get("schema", parameter), file, name
            )
    response = operation["responses"].get(str(status))
    if response is None and status < 400:
        yield f"status {status} is not in the spec"
    elif reply is not None:
        response, home = _resolve(
            response or operation["responses"]["default"], file
        )
        if "$ref" in response.get("schema", {}):
            yield from faults(reply, response["schema"], home, "reply")
