"""The pydantic validators that flags and graph keys share, and their JSON Schema."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, WrapValidator
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from baton.settings.schema import values
from baton.settings.schema.setting import Setting
from baton.settings.schema.suggestions import suggestion

SCALAR_TYPES = ["string", "number", "boolean", "null"]
ANY_SCALAR = pydantic.WithJsonSchema({"type": SCALAR_TYPES})
EMPTY_OR_VARIABLE = r"^$|\$\{"

_READERS: dict[type, Callable[[str], Any]] = {
    bool: values.to_bool,
    int: values.to_int,
    float: values.to_float,
    str: str,
    Path: values.to_path,
    dict: values.to_object,
}


def with_message(message: Callable[[Any], str]) -> WrapValidator:
    """Words the failure of the constraints that stand before it. `message` is given the value."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message(value)) from None

    return WrapValidator(validate)


def choice_message(choices: Sequence[str], cutoff: float = 0.0) -> WrapValidator:
    return with_message(
        lambda text: (
            f"expected one of {', '.join(choices)}, got {text!r}"
            + suggestion(text, choices, cutoff=cutoff)
        )
    )


def reason(error: ValueError) -> str:
    """The message of the validator that failed, without pydantic's frame around it."""
    return str(error.errors()[0]["ctx"]["error"] if isinstance(error, ValidationError) else error)


def flag_adapter(setting: Setting) -> TypeAdapter[Any]:
    """Turns the text of a flag into its value."""
    kind: Any = setting.kind
    checks: list[Any] = []
    if setting.choices:
        kind = Literal[(*setting.choices, *setting.synonyms)]
        checks.append(choice_message(setting.choices, cutoff=0.6))
    if setting.limits:
        checks.append(Field(ge=setting.minimum, gt=setting.above, le=setting.maximum))
        checks.append(with_message(lambda value: f"must be {setting.limits}, got {value}"))
    checks.append(BeforeValidator(setting.read or _READERS[setting.kind]))
    if setting.kind is dict:
        kind, switch = Any, ["boolean"] if setting.const else []
        checks.append(pydantic.WithJsonSchema({"type": ["object", "string", "null", *switch]}))
    elif setting.read or setting.kind is Path:
        checks.append(ANY_SCALAR)
    return TypeAdapter(Annotated[kind, *checks])


class SchemaAsWritten(GenerateJsonSchema):
    """In a graph, a number may be quoted, and any value may be empty or a `${VARIABLE}`."""

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": SCALAR_TYPES}

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return _or_quoted(super().int_schema(schema), r"[0-9][0-9_]*(\.0*)?")

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return _or_quoted(super().float_schema(schema), r"[0-9_.]+([eE][-+]?[0-9]+)?")

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return choice_schema([True, False, 1, 0, *values.TRUE_WORDS, *values.FALSE_WORDS])

    def literal_schema(self, schema: Any) -> JsonSchemaValue:
        return choice_schema(schema["expected"])

    def tuple_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": [*SCALAR_TYPES, "array"], "items": {"type": SCALAR_TYPES}}

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        """Each type above admits null already."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """The descriptions give the defaults, most of which depend on other keys."""
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


def choice_schema(choices: Sequence[object]) -> JsonSchemaValue:
    unset = {"type": ["null", "string"], "pattern": EMPTY_OR_VARIABLE}
    return {"anyOf": [{"enum": list(choices)}, unset]}


def _or_quoted(number: JsonSchemaValue, digits: str) -> JsonSchemaValue:
    pattern = rf"{EMPTY_OR_VARIABLE}|^\s*[-+]?{digits}\s*$"
    return number | {"type": [number["type"], "string", "null"], "pattern": pattern}
