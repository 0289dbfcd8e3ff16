"""Types that people put in the pydantic models of their structured output."""

import datetime as dt
import enum
import ipaddress
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    barks: bool = True


class Tree(BaseModel):
    children: list["Tree"] = []


class Sum(BaseModel):
    kind: Literal["sum"] = "sum"
    left: Annotated["Sum | Cat", Field(discriminator="kind")]


class Color(enum.Enum):
    RED = "red"
    DARK_BLUE = "dark blue"


class Point(NamedTuple):
    x: float
    y: float = 0


TYPES = {
    "decimal": Decimal,
    "money": Annotated[Decimal, Field(max_digits=5, decimal_places=2)],
    "few digits": Annotated[Decimal, Field(max_digits=3)],
    "many digits": Annotated[Decimal, Field(max_digits=28)],
    "many places": Annotated[Decimal, Field(max_digits=38, decimal_places=18)],
    "cents": Annotated[Decimal, Field(decimal_places=2)],
    "positive decimal": Annotated[Decimal, Field(gt=0)],
    "price": Annotated[Decimal, Field(ge=0, max_digits=8, decimal_places=2)] | None,
    "fraction": Fraction,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "optional tagged unions": list[Annotated[Cat | Dog, Field(discriminator="kind")]] | None,
    "expression": Sum,
    "union": Cat | Dog | int,
    "recursive": Tree,
    "enum": Color,
    "by enum": dict[Color, bool],
    "by uuid": dict[uuid.UUID, bool],
    "by date": dict[dt.date, bool],
    "by pattern": dict[Annotated[str, Field(pattern="^k[0-9]$")], bool],
    "by short name": dict[Annotated[str, Field(max_length=2)], bool],
    "mapping": dict[str, int],
    "anything": Any,
    "tuple": tuple[int, bool],
    "named tuple": Point,
    "set": set[int],
    "frozen set": frozenset[Color],
    "bounded": Annotated[int, Field(ge=-3, lt=40, multiple_of=5)],
    "share": Annotated[float, Field(gt=0, le=1)],
    "pattern": Annotated[str, Field(pattern=r"^\d{2}-\w$")],
    "bytes": bytes,
    "date": dt.date,
    "time": dt.time,
    "datetime": dt.datetime,
    "aware datetime": pydantic.AwareDatetime,
    "duration": dt.timedelta,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "path": Path,
    "url": pydantic.AnyUrl,
    "http url": pydantic.HttpUrl,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "any address": pydantic.IPvAnyAddress,
    "secret": pydantic.SecretStr,
    "strict": pydantic.StrictInt,
}
