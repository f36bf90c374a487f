"""Thirty schemas of different shapes, each bounded so that a small model finishes it."""


def record(required=True, **properties):
    listed = list(properties) if required is True else required
    return {
        "type": "object",
        "properties": properties,
        "required": listed,
        "additionalProperties": False,
    }


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def text(**more):
    return {"type": "string", **(more or {"maxLength": 10})}


def between(low, high, kind="integer", **more):
    return {"type": kind, "minimum": low, "maximum": high, **more}


FLAG, NULL = {"type": "boolean"}, {"type": "null"}

SCHEMAS = [
    FLAG,
    between(-17, 250),
    between(10, 99, multipleOf=7),
    between(0.25, 0.75, "number", multipleOf=0.125),
    {"type": "integer", "exclusiveMinimum": 3, "exclusiveMaximum": 6},
    text(minLength=3, maxLength=6),
    text(pattern="^[A-Z]{2}-[0-9]{3}$"),
    text(pattern="^(é|東京|🧵){1,2}$"),
    text(format="date"),
    text(format="ipv4"),
    text(format="uuid"),
    {"enum": ["red", 7, None, [1, 2], {"a": "b"}]},
    {"const": 'quote " and \\ and \n'},
    {"type": ["null", "boolean"]},
    array(between(0, 9), 2, 5),
    array(array(FLAG, 1, 2), 1, 2),
    {"type": "array", "prefixItems": [text(), between(0, 5)], "items": False, "minItems": 2},
    record(name=text(), age=between(0, 120)),
    record(["b"], a=FLAG, b=NULL, c=between(1, 3)),
    record(**{"with space": FLAG, "ünï": NULL, 'q"': between(0, 1)}),
    record(inner=record(deep=record(leaf=FLAG))),
    array(record(id=between(1, 9), tag={"enum": ["x", "y"]}), 1, 2),
    {"anyOf": [text(), between(0, 9), array(NULL)]},
    {
        "oneOf": [
            record(kind={"const": "a"}, n=between(0, 9)),
            record(kind={"const": "b"}, s=text()),
        ]
    },
    {"allOf": [between(0, 50), between(40, 90)]},
    {
        "$defs": {"digit": between(0, 9)},
        **record(x={"$ref": "#/$defs/digit"}, y={"$ref": "#/$defs/digit"}),
    },
    {
        "$defs": {"tree": record(["v"], v=FLAG, next={"$ref": "#/$defs/tree"})},
        "$ref": "#/$defs/tree",
    },
    {
        "type": "object",
        "patternProperties": {"^k[0-9]$": FLAG},
        "additionalProperties": False,
        "maxProperties": 2,
    },
    {**record([]), "title": "Empty", "description": "Nothing at all"},
    record(when=text(format="date"), tags=array(text(), 0, 2), score=between(0, 10)),
]
