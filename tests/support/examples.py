"""Makes arguments that fit a schema, without the help of the code under test."""

import jsonschema


def example(schema, root, depth=0):
    """A value that fits, with every property that is not deeply nested."""
    while "$ref" in schema:
        target = root
        for part in schema["$ref"].split("/")[1:]:
            target = target[int(part) if isinstance(target, list) else part]
        schema = target
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][-1]
    if "anyOf" in schema or "oneOf" in schema:
        rest = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
        candidates = (example(rest | each, root, depth) for each in schema.get("anyOf") or schema["oneOf"])
        return next(filter(jsonschema.Draft7Validator(root).evolve(schema=schema).is_valid, candidates))
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            declared = schema.get("properties", {})
            names = {**(declared if depth < 6 else {}), **dict.fromkeys(schema.get("required", ()))}
            return {name: example(declared.get(name, {}), root, depth + 1) for name in names}
        case "array":
            return [example(schema.get("items", {}), root, depth + 1)] * max(schema.get("minItems", 1), 1)
        case "integer" | "number":
            return schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
        case "boolean":
            return True
        case "null":
            return None
    return "x" * max(schema.get("minLength", 1), 1)
