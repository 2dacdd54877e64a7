"""Takes a tool's schema apart by type, for the syntaxes whose values are not written as JSON."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any
from urllib.parse import unquote

from chiasm_engine.errors import InvalidRequestError

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_TYPE_OF |= {list: "array", dict: "object"}
_NOTES = frozenset({"title", "description", "default", "examples", "deprecated", "$defs"})
_MOST_STEPS = 4096  # references may loop, or multiply


def type_of(value: Any) -> str:
    return _TYPE_OF[type(value)]


def _target(reference: str, root: Mapping[str, Any]) -> Any:
    if not reference.startswith("#"):
        raise LookupError
    steps = (unquote(s).replace("~1", "/").replace("~0", "~") for s in reference.split("/")[1:])
    return reduce(lambda at, step: at[int(step) if isinstance(at, list) else step], steps, root)


def _both(outer: Schema, inner: Any) -> Any:
    if inner is False:
        return False
    inner = {} if inner is True else inner
    if clashes := [k for k in outer.keys() & inner.keys() - _NOTES if outer[k] != inner[k]]:
        raise InvalidRequestError(f"{min(clashes)!r:.40} is set by two schemas that both apply")
    return {**inner, **outer}


def _split(schema: Schema, root: Mapping[str, Any], types_only: bool) -> list[Any] | None:
    """One step towards `alternatives`, or None for a schema that is one already."""
    rest = dict(schema)
    if "$ref" in rest:
        return [_both(rest, _target(rest.pop("$ref"), root))]
    if "allOf" in rest:
        return [reduce(_both, rest.pop("allOf"), rest)]
    for keyword in ("anyOf", "oneOf"):
        if keyword in rest:
            return [_both(rest, branch) for branch in rest.pop(keyword)]
    if "enum" in rest:
        values = rest.pop("enum")
        if types_only:  # so that an enum of any length takes few steps
            values = {type(value): value for value in values}.values()
        return [_both(rest, {"const": value}) for value in values]
    if "const" in rest and "type" not in rest:
        return [rest | {"type": type_of(rest["const"])}]
    if not isinstance(kinds := rest.get("type", TYPES), str):
        return [rest | {"type": kind} for kind in kinds]
    if "const" in rest and not has_type(rest["const"], kinds):
        return []
    return None


def has_type(value: Any, kind: str) -> bool:
    return type_of(value) == kind or (type_of(value), kind) == ("integer", "number")


def _tags(schema: Schema) -> dict[str | None, str]:
    """The constants that all of its values share: the value itself, or some of its fields."""
    if "const" in schema:
        return {None: repr(schema["const"])}
    fields = (item for item in schema.get("properties", {}).items() if isinstance(item[1], dict))
    return {
        name: repr(values[0])
        for name, field in fields
        if name in schema.get("required", ())
        if len(values := [field["const"]] if "const" in field else field.get("enum", ())) == 1
    }


def _are_exclusive(schemas: Sequence[Schema]) -> bool:
    """Whether types or tags show that no value matches two of these `alternatives`."""
    by_type = defaultdict(list)
    for schema in schemas:
        by_type["number" if schema["type"] == "integer" else schema["type"]].append(_tags(schema))
    return all(
        len(group) == 1
        or any(len({tags[key] for tags in group if key in tags}) == len(group) for key in group[0])
        for group in by_type.values()
    )


def alternatives(schema: Any, root: Mapping[str, Any], *, types_only: bool = False) -> list[Schema]:
    """Schemas with one type each, and with no reference, union or enum at their top."""
    found: list[Schema] = []
    pending, must_exclude = [schema], False
    for _ in range(_MOST_STEPS):
        if not pending:
            if must_exclude and not _are_exclusive(found):
                raise InvalidRequestError(
                    "oneOf can be enforced only if its branches exclude each other"
                )
            return found
        if (entry := pending.pop()) is False:
            continue
        try:
            entry = {} if entry is True else dict(entry)
            parts = _split(entry, root, types_only)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InvalidRequestError("the schema is malformed, or refers to nothing") from error
        if parts is None:
            found.append(entry)
        must_exclude |= "oneOf" in entry
        pending += reversed(parts or ())
    raise InvalidRequestError("the schema has too many alternatives, or its references loop")


def parameter_types(parameters: Mapping[str, Any], name: str) -> set[str]:
    """Every type, if the schema does not say."""
    try:
        kinds = {
            branch["type"]
            for whole in alternatives({**parameters, "type": "object"}, parameters)
            if isinstance(listed := whole.get("properties", {}), Mapping)
            if name in listed or "additionalProperties" in whole
            for branch in alternatives(
                listed.get(name, whole.get("additionalProperties")), parameters, types_only=True
            )
        }
    except (InvalidRequestError, TypeError, AttributeError):  # a loose tool may have any schema
        kinds = set()
    return kinds or set(TYPES)
