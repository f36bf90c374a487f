"""What an output must look like. These are plans; ``transforms`` enforces them."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, TypeAlias

import msgspec

from . import checks
from .digests import digest
from .documents import Record
from .errors import InvalidInput, Unsupported
from .gbnf import Gbnf
from .typed import require_shallow

MAX_BYTES = 2**20
MAX_DEPTH = 100
MAX_CHOICES = 2**16

_SUBSCHEMAS = (
    "items",
    "additionalItems",
    "additionalProperties",
    "prefixItems",
    "anyOf",
    "oneOf",
    "allOf",
)
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def _source(name: str, value: object) -> str:
    text = checks.instance(name, value, str)
    if (size := len(checks.utf8(name, text))) > MAX_BYTES:
        raise InvalidInput(f"the {name} has {size} bytes, over the limit of {MAX_BYTES}")
    return text


class Constraint(Record, frozen=True, dict=True, kw_only=True, tag_field="kind"):
    """The base of all that ``constraint=`` takes. It sees generated text only, never the prompt."""

    after: "str | int | Regex | None" = None
    """Leave the output free until it has had this text, this token, or a match of this pattern."""
    required: bool = False
    """With ``after``, keep the model from ending before that."""

    def __post_init__(self) -> None:
        self._check("required", checks.instance, bool)
        if isinstance(self.after, Regex):
            try:
                empty = re.compile(self.after.pattern.encode()).search(b"")
            except (re.error, RecursionError, OverflowError) as error:
                raise InvalidInput(f"the pattern in after= is broken: {error}") from None
            if empty or self.after.after is not None:
                raise InvalidInput("the pattern in after= must need some text, and have no after=")
        elif isinstance(self.after, str):
            self._check("after", checks.label)
        elif self.after is not None:
            self._check("after", checks.token_id)

    @cached_property
    def digest(self) -> str:
        return digest("logit-loom/constraint/1", self)


class Regex(Constraint, frozen=True, tag="regex"):
    r"""The whole output matches a pattern. It has no look-around, and ``\d`` is ASCII."""

    pattern: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("pattern", _source)


class Choice(Constraint, frozen=True, tag="choice"):
    """The output is one of these strings."""

    options: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("options", checks.sequence, MAX_CHOICES)
        if not self.options:
            raise InvalidInput("a choice needs at least one string")
        _source("choice", "".join(checks.instance("an option", it, str) for it in self.options))


class Grammar(Constraint, frozen=True, tag="grammar"):
    """A context-free grammar: llama.cpp's GBNF if it has a ``::=`` rule, or llguidance's Lark."""

    text: str
    syntax: Literal["gbnf", "lark"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("text", lambda _, text: _source("grammar", text).removeprefix("\ufeff"))
        found = "gbnf" if re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", self.text) else "lark"
        self._check(
            "syntax", lambda name, given: checks.one_of(name, given or found, ("gbnf", "lark"))
        )
        if self.syntax == "gbnf":
            Gbnf(self.text)


class JsonSchema(Constraint, frozen=True, tag="json-schema"):
    """JSON that validates: against a dict or its JSON, or a msgspec, dataclass or pydantic type.

    Properties come in the schema's order. A type takes no properties but its own.
    """

    schema: Any
    """Kept as JSON text, so that its order counts in a digest."""
    whitespace: int = 24
    """The most white space characters in a row, outside strings."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("whitespace", checks.integer, 0, 1024)
        self._check("schema", _schema)

    def to_dict(self) -> dict[str, Any]:
        schema: dict[str, Any] = json.loads(self.schema)
        return schema


def _schema(name: str, value: Any) -> str:
    closed = not isinstance(value, Mapping | str | bool)
    try:
        if isinstance(value, str):
            value = json.loads(_source(name, value).removeprefix("\ufeff"))
        elif closed:
            own = getattr(value, "model_json_schema", None)
            value = own() if own else msgspec.json.schema(value)
        text = json.dumps({} if value is True else value, allow_nan=False, default=dict)
        schema = json.loads(_source(name, text))
    except InvalidInput:
        raise
    except RecursionError:
        raise InvalidInput(f"the schema is nested more than {MAX_DEPTH} deep") from None
    except Exception as error:  # A type's own hooks may raise anything.
        raise InvalidInput(
            f"{checks.show(value)} is not a JSON schema or a type: {error}"
        ) from None
    if not isinstance(schema, dict):
        raise InvalidInput(f"a JSON schema is an object, not {checks.show(schema)}")
    require_shallow("the schema", schema, MAX_DEPTH)
    _prepare(schema, closed)
    return json.dumps(schema, separators=(",", ":"))


def _prepare(schema: object, closed: bool) -> None:
    """Refuse what llguidance would accept and not enforce. It refuses the rest by itself."""
    if isinstance(schema, list):
        for item in schema:
            _prepare(item, closed)
    if not isinstance(schema, dict):
        return
    if "x-guidance" in schema:
        raise Unsupported("the keyword x-guidance could switch enforcement off; remove it")
    least, required = schema.get("minProperties"), schema.get("required")
    certain = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > max(certain, 1):
        raise Unsupported("the keyword minProperties cannot be enforced, since a key could repeat")
    if closed and "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for keyword in _SUBSCHEMAS:
        _prepare(schema.get(keyword), closed)
    for keyword in _NAMED_SUBSCHEMAS:
        if isinstance(named := schema.get(keyword), dict):
            _prepare(list(named.values()), closed)


AnyConstraint: TypeAlias = JsonSchema | Regex | Choice | Grammar
