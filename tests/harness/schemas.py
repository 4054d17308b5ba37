"""Schemas and tools that even a random model soon finishes, and one that takes it hundreds of tokens."""


def strict(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}}


def digits(count):
    return strict(digits={"type": "array", "items": {"enum": [*range(10)]}, "minItems": count, "maxItems": count})


CITY = strict(city={"$ref": "#/$defs/City"}) | {"$defs": {"City": {"enum": ["Paris", "Zürich"]}}}
WEATHER = tool("weather", CITY)
