"""JSON schemas and tools for tests. They allow so few values that even a random model finishes them."""


def strict(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}}


def digits(count):
    """Forces an output of about three tokens for each digit, so a test can choose how long it takes."""
    return strict(digits={"type": "array", "items": {"enum": [*range(10)]}, "minItems": count, "maxItems": count})


CITY = strict(city={"$ref": "#/$defs/City"}) | {"$defs": {"City": {"enum": ["Paris", "Zürich"]}}}
WEATHER = tool("weather", CITY)
