"""Small JSON schemas that cost a great deal to compile or to follow."""

from tests.harness.schemas import strict

STRING = {"type": "string"}


def product_of_choices(factors, tag=""):
    """Its grammar has 4 to the power of `factors` alternatives."""
    names = [[f"p{tag}{factor}_{choice}" for choice in range(4)] for factor in range(factors)]
    options = [[{"type": "object", "properties": {name: STRING}, "required": [name]} for name in row] for row in names]
    return {"allOf": [{"anyOf": row} for row in options]}


def chain(length):
    definitions = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {}}}


def doubling(levels):
    """Its only instance has 2 to the power of `levels` strings."""
    pairs = {str(n): [{"$ref": f"#/$defs/{n + 1}"}] * 2 for n in range(levels)}
    definitions = {
        n: {"type": "array", "prefixItems": pair, "minItems": 2, "items": False} for n, pair in pairs.items()
    }
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(levels): {"const": "x" * 1000}}}


def optional(count):
    return strict(**{f"p{n}": STRING for n in range(count)}) | {"required": []}
