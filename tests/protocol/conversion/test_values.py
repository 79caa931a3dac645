"""What a handler, tool or guard returns or is given arrives intact, or is refused with the name of its field."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal
from uuid import UUID

import numpy as np
import pytest
from pydantic import (
    AfterValidator,
    AliasPath,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    PlainSerializer,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from rolemesh import Verdict
from rolemesh_protocol.conversion.declared_type import DeclaredType
from rolemesh_protocol.errors import InvalidInput


class Pet(BaseModel):
    name: str


class Dog(Pet):
    kind: Literal["dog"] = "dog"


class Login(BaseModel):
    token: SecretStr


class Draft(BaseModel):
    note: str = Field("", exclude=True)


class Open(BaseModel, extra="allow"):
    id: int

    @computed_field
    def double(self) -> int:
        return 2 * self.id


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    due_on: date | None = None


class Renaming(BaseModel):
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def rename(cls, data):
        return {"name": data["Name"]}


class Summarised(BaseModel):
    first: str
    last: str

    @model_serializer
    def only_first(self):
        return self.first


class Row(TypedDict):
    id: int


@dataclass
class Point:
    x: float


@dataclass
class Point3(Point):
    z: float


class Colour(Enum):
    RED = "red"


def holding(hint, value, **config):
    """A model with one field, `it`."""
    return create_model("Holder", __config__=ConfigDict(**config), it=(hint, ...))(it=value)


Rounded = Annotated[float, PlainSerializer(lambda value: round(value, 1))]
AsFloat = Annotated[Decimal, PlainSerializer(float)]
Revealed = Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)]
Sorted = Annotated[set[int], PlainSerializer(lambda value: sorted(value, reverse=True))]
Cents = Annotated[int, AfterValidator(lambda value: value * 100)]


@pytest.mark.parametrize(
    ("hint", "value", "said"),
    [
        (Login, Login(token="abc123"), "^token: it is a secret"),
        (Any, {"logins": [Login(token="abc123")]}, r"^logins\.0\.token: it is a secret"),
        (Any, SecretStr("abc123"), "it is a secret"),
        (dict[str, Any], {"key": SecretStr("abc123")}, "^key: it is a secret"),
        (Verdict, Verdict(action="rewrite", value=Login(token="abc123")), r"^value\.token"),
        (Verdict, {"action": "rewrite"}, "needs the `value`"),
        (Draft, Draft(note="abc123"), "^note: it would be left out"),
        (Pet, Dog(name="Rex"), "^kind: it would be left out"),
        (Any, holding(list[Pet], [Dog(name="Rex")]), r"^it\.0\.kind"),
        (Point, Point3(1, 2), "^z: it would be left out"),
        (list[Pet], [{"name": "Rex", "age": 3}], r"^0\.age: the declared type has no such field"),
        (Point, {"x": 1, "z": 2}, "^z: the declared type"),
        (Row, {"id": 1, "more": 2}, "^more: the declared type"),
        (Camel, {"due_on": "2026-12-31"}, "^due_on: it would be ignored.*'dueOn'"),
        (Any, holding(Rounded, 1.26), "^it: its serializer changes it"),
        (Any, holding(AsFloat, "0.12345678901234567890"), "^it: its serializer"),
        (Any, holding(bytes, b"abc", ser_json_bytes="base64"), "bytes"),
        (list[Summarised], [Summarised(first="a", last="b")], "^0: its serializer"),
        (Any, {"counts": {1: "a", "1": "b"}}, "^counts: two of its keys"),
        (Any, [{True: "a", "true": "b"}], "two of its keys"),
        (Any, {date(2026, 1, 1): "a", "2026-01-01": "b"}, "two of its keys"),
        (dict[int, str], {1: "a", "1": "b"}, "two of its keys"),
        (float, 2**53 + 1, "lose some of its digits"),
        (dict[str, float], {"sum": Decimal("0.12345678901234567890")}, "^sum: a float would lose"),
        (int, "02134", "leading zero"),
        (list[int], [1, True], "^1: a boolean"),
        (int, np.float32(1.5), "fractional"),
        (Any, {"mean": np.float32("nan")}, "JSON cannot hold"),
        (Any, np.array(["2026-01-01"], "datetime64[ns]"), "datetime64"),
        (set[float], {float("nan")}, "JSON cannot hold"),
        (float, float("nan"), "JSON cannot hold NaN"),
        (Any, Decimal("NaN"), "JSON cannot hold"),
        (Any, {"tags": {"a"}}, "holds a set"),
        (Any, [object()], "JSON cannot hold"),
    ],
)
def test_an_output_that_would_change_is_refused(hint, value, said):
    with pytest.raises(InvalidInput, match=said) as caught:
        DeclaredType.of(hint, "output").dump(value)
    assert "abc123" not in str(caught.value)


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Any, {"max": np.int64(2), "all": np.True_, "row": np.eye(2)[0]}, {"max": 2, "all": True, "row": [1.0, 0.0]}),
        (Any, Counter(np.array([7, 7])), {"7": 2}),
        (dict[str, int | bool], {"max": np.uint64(2**63), "all": np.True_}, {"max": 2**63, "all": True}),
        (list[float], np.array([0.5], "float32"), [0.5]),
        (Any, holding(Any, [np.int64(2), np.arange(2)]), {"it": [2, [0, 1]]}),
        (Any, {1: "a", "2": "b", None: "c"}, {"1": "a", "2": "b", "null": "c"}),
        (Any, {"\ud83d": date(2026, 1, 1).isoformat(), "n": np.int8(1)}, {"\ud83d": "2026-01-01", "n": 1}),
        (Any, [Decimal("19.90"), Colour.RED, Point(1.5)], ["19.90", "red", {"x": 1.5}]),
        (dict[Colour, int], {Colour.RED: 1}, {"red": 1}),
        (float, Decimal("19.99"), 19.99),
        (Any, Dog(name="Rex"), {"name": "Rex", "kind": "dog"}),
        (Draft, Draft(), {}),
        (Open, {"id": 1, "more": [2]}, {"id": 1, "more": [2], "double": 2}),
        (Camel, Camel(dueOn="2026-12-31"), {"dueOn": "2026-12-31"}),
        (Renaming, {"Name": "Rex"}, {"name": "Rex"}),
        (Any, holding(Revealed, "abc"), {"it": "abc"}),
        (Any, holding(AsFloat, "19.99"), {"it": 19.99}),
        (Any, holding(Cents, 2), {"it": 200}),
        (Sorted, {1, 2}, [2, 1]),
        (Base64Bytes, "YWJj", "YWJj"),
        (RootModel[list[date]], ["2026-12-31"], ["2026-12-31"]),
        (list[int], (each for each in (1, 2)), [1, 2]),
    ],
)
def test_an_output_arrives_intact(hint, value, expected):
    assert repr(DeclaredType.of(hint, "output").plain(value)) == repr(expected)


def test_types_that_json_writes_as_text_come_back_equal():
    shape = DeclaredType.of(
        tuple[datetime, timedelta, UUID, Decimal, HttpUrl, bytes, frozenset[int], dict[int, date]], "it"
    )
    value = (
        *(datetime(2026, 1, 1, 0, 0, 0, 5, UTC), timedelta(400, 1.5), UUID(int=7), Decimal("0.12345678901234567890")),
        *(HttpUrl("https://example.com/"), b"abc", frozenset((1, 2)), {7: date(2026, 1, 1)}),
    )
    assert shape.load(shape.plain(value)) == value


@pytest.mark.parametrize(
    ("hint", "value", "said"),
    [
        (Row, {"id": "02134"}, "^id: a number would lose its leading zero"),
        (set[int], ["02134"], "leading zero"),
        (dict[int, str], {"02134": "a"}, "leading zero"),
        (dict[float, str], {"1.1": "a", "1.10": "b"}, "two of its keys"),
        (list[Point], [{"x": 9007199254740993}], r"^0\.x: a float would lose"),
        (float, "9007199254740993", "a float would lose"),
        (float, "nan", "not a finite number"),
        (Point, {"x": True}, "^x: a boolean is not a number"),
        (datetime, 20261231, "seconds since 1970"),
        (Camel, {"due_on": "2026-12-31"}, "would be ignored"),
        (create_model("Out", due=(int, Field(0, serialization_alias="by"))), {"by": 5}, "^by: it would be ignored"),
    ],
)
def test_an_input_that_would_change_is_refused(hint, value, said):
    with pytest.raises(InvalidInput, match=said):
        DeclaredType.of(hint, "input").load(value)


def test_an_input_may_be_converted_where_nothing_is_lost():
    def load(hint, value):
        return DeclaredType.of(hint, "input").load(value)

    assert load(tuple[int, float, float, bool, int], ["7", 3, "19.90", "FALSE", 2.0]) == (7, 3.0, 19.9, False, 2)
    assert load(Pet, {"name": "Rex", "owner": "not read by this step"}) == Pet(name="Rex")
    assert load(Annotated[int, BeforeValidator(lambda text: int(text, 8))], "0755") == 493
    assert load(create_model("Deep", city=(str, Field(validation_alias=AliasPath("at", 0)))), {"at": ["a"]}).city == "a"


def test_the_input_type_of_a_model_role_can_keep_a_secret_from_the_model():
    shape = DeclaredType.of(Login, "input")
    assert shape.masked(shape.load({"token": "abc123"})) == {"token": "**********"}


def test_a_padded_month_and_what_a_fields_own_validator_parses_are_accepted():
    class Order(BaseModel):
        month: int
        agent: Annotated[int, BeforeValidator(int)]
        number: int

        @field_validator("number", mode="before")
        @classmethod
        def parse(cls, text):
            return int(text)

    order = DeclaredType.of(Order, "input").load({"month": "03", "agent": "007", "number": "00042"})
    assert (order.month, order.agent, order.number) == (3, 7, 42)


def test_an_output_type_that_says_to_ignore_other_keys_drops_them():
    class Name(BaseModel, extra="ignore"):
        name: str

    assert DeclaredType.of(Name, "output").plain({"name": "Rex", "age": 3}) == {"name": "Rex"}
