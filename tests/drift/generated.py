"""Random schemas, small edits of them and values, over so few names and numbers that they collide often."""

import copy

NAMES = ["a", "b", "c", "ab"]
SCALARS = [None, True, False, -1, 0, 1, 2, 3, 4, 6, 0.5, 1.5, 2.5, "", "a", "b", "ab", "ba", "abc", "1", "a1", "A"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
PATTERNS = ["^a", "b$", "^[a-z]+$", "^[a-z0-9]*$", r"\d", "^(a|b)$", "^.{2}$", "^(?!ab)", r"^(.)\1$", r"\ba"]
DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2020: "https://json-schema.org/draft/2020-12/schema",
}


def value(random, depth=2):
    roll = random.random()
    if depth == 0 or roll < 0.5:
        return random.choice(SCALARS)
    if roll < 0.75:
        return [value(random, depth - 1) for _ in range(random.randrange(4))]
    return {name: value(random, depth - 1) for name in random.sample([*NAMES, "z"], random.randrange(4))}


def keywords(random, depth, draft, nested):
    """A keyword or two. `nested` is true below a property or an item, where a reference cannot loop."""

    def here():
        return schema(random, depth - 1, draft, nested)

    def below():
        return schema(random, depth - 1, draft, True)

    def names():
        return random.sample(NAMES, random.randint(1, 2))

    def several(make):
        return [make() for _ in range(random.randint(1, 3))]

    def size():
        return random.randrange(4)

    bound = random.choice([0, 1, 2, 3, 1.5])
    end = random.choice(["Minimum", "Maximum"])
    plain = [
        lambda: {"type": random.choice(TYPES)},
        lambda: {"type": random.choice(TYPES)},
        lambda: {"type": random.sample(TYPES, 2)},
        lambda: {"enum": random.sample(SCALARS, 3)},
        lambda: {"const": value(random, 1)},
        lambda: {end.lower(): bound},
        lambda: {end.lower(): bound, f"exclusive{end}": True} if draft == 4 else {f"exclusive{end}": bound},
        lambda: {"multipleOf": random.choice([2, 3, 0.5])},
        lambda: {random.choice(["min", "max"]) + random.choice(["Length", "Items", "Properties"]): size()},
        lambda: {"pattern": random.choice(PATTERNS)},
        lambda: {"required": names()},
        lambda: {"uniqueItems": True},
        lambda: {"additionalProperties": False},
        lambda: {"dependentRequired" if draft == 2020 else "dependencies": {random.choice(NAMES): names()}},
    ]
    if nested:
        plain.append(lambda: {"$ref": "#/definitions/node"})
    compound = [
        lambda: {"properties": {name: below() for name in names()}},
        lambda: {"properties": {name: below() for name in names()}, "type": "object"},
        lambda: {"additionalProperties": below()},
        lambda: {"patternProperties": {random.choice(PATTERNS[:4]): below()}},
        lambda: {"propertyNames": below()},
        lambda: {"items": below()},
        lambda: {"prefixItems" if draft == 2020 else "items": several(below)},
        lambda: {"unevaluatedItems" if draft == 2020 else "additionalItems": below()},
        lambda: {"unevaluatedProperties": below()},
        lambda: {"contains": below()},
        lambda: {"contains": below(), random.choice(["minContains", "maxContains"]): size()},
        lambda: {random.choice(["anyOf", "oneOf", "allOf"]): several(here)},
        lambda: {random.choice(["anyOf", "oneOf"]): several(here)},
        lambda: {"not": here()},
        lambda: {"if": here(), random.choice(["then", "else"]): here()},
        lambda: {"dependentSchemas" if draft == 2020 else "dependencies": {random.choice(NAMES): here()}},
    ]
    return random.choice(plain + compound if depth > 0 else plain)()


def schema(random, depth, draft, nested=False):
    if draft > 4 and random.random() < 0.08:
        return random.random() < 0.6
    result = {}
    for _ in range(random.randint(1, 3)):
        result |= keywords(random, depth, draft, nested)
    return result


def pair(random):
    """Two schemas with one parameter, `v`, the second a small edit of the first."""
    draft = random.choice([4, 7, 2020, 2020])
    old = {"v": {"allOf": [schema(random, 2, draft)]}, "node": {"allOf": [schema(random, 1, draft)]}}
    new = copy.deepcopy(old)
    for _ in range(random.randint(1, 2)):
        place = random.choice(list(places(new["v"] if random.random() < 0.85 else new["node"])))
        if place and random.random() < 0.5:
            removed = random.choice(list(place))
            del place[removed]
            if draft == 4:
                place.pop(f"exclusive{removed.title()}", None)
        else:
            place |= keywords(random, 1, draft, False)
    return [
        {
            "$schema": DRAFTS[draft],
            "type": "object",
            "properties": {"v": side["v"]},
            "definitions": {"node": side["node"]},
        }
        for side in (old, new)
    ]


def places(node):
    if isinstance(node, list):
        for each in node:
            yield from places(each)
    elif isinstance(node, dict):
        yield node
        for keyword, inner in node.items():
            if keyword in ("properties", "patternProperties", "dependentSchemas"):
                yield from places(list(inner.values()))
            elif keyword not in ("enum", "const", "dependencies", "dependentRequired"):
                yield from places(inner)
