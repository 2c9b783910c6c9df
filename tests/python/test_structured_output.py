"""A random model walks at random under a schema's masks, and independent validators judge it."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, Literal
from uuid import UUID

import families
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, TypeAdapter

Short = Annotated[str, Field(min_length=1, max_length=5)]


class Yarn(Enum):
    WOOL = 'wool "grey"'
    SILK = "sílk"


class Warp(BaseModel):
    kind: Literal["warp"] = "warp"
    ends: int = Field(ge=-7, lt=250, multiple_of=3)


class Weft(BaseModel):
    kind: Literal["weft"] = "weft"
    yarn: Yarn | None = None


class Cloth(BaseModel):
    name: Short
    thread: Warp | Weft = Field(discriminator="kind")
    size: tuple[Annotated[float, Field(gt=0, le=0.35)], bool]
    counts: dict[Yarn, int] = Field(default={}, max_length=2)
    lining: "list[Cloth]" = Field(default=[], max_length=1)


class Order(BaseModel):
    id: UUID
    day: date
    at: datetime
    hour: time
    takes: timedelta
    hosts: tuple[IPv4Address, IPv6Address]
    price: Decimal


# As Zod writes its schemas.
SIGN_UP = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "email": {
            "type": "string",
            "format": "email",
            "maxLength": 12,
            "pattern": r"^(?!\.)(?!.*\.\.)[a-c.]*[a-c]@([a-c0-9]+\.)+[a-z]{2,}$",
        },
        "age": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        "code": {"type": "string", "pattern": "[A-C]{2}-", "minLength": 4, "maxLength": 6},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["email", "age", "code", "note"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return families.make_model(folder, "llama", max_position_embeddings=8192)


def generate(weft, model, folder, schema, *options):
    (folder / "schema.json").write_text(json.dumps(schema))
    options = ("--json-schema", folder / "schema.json", "--temperature", 5, "--seed", 1, *options)
    reply = weft("generate", "--model", model, "--max-tokens", 8000, *options)
    assert reply["stop"] == "end"
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    validator.validate(json.loads(reply["text"]))
    return reply["text"]


@pytest.mark.parametrize("kind", [Cloth, Order])
def test_replies_fit_pydantics_models(weft, model, tmp_path, kind):
    several = TypeAdapter(Annotated[list[kind], Field(min_length=6, max_length=6)])
    several.validate_json(generate(weft, model, tmp_path, several.json_schema()))


def test_a_turn_fits_zods_schema(weft, model, tmp_path):
    schema = {"type": "array", "items": SIGN_UP, "minItems": 8, "maxItems": 8}
    generate(weft, model, tmp_path, schema, "--chat", "--prompt", "Sign up")


def test_a_schema_that_is_not_enforced_is_refused(weft, model, tmp_path):
    (tmp_path / "set.json").write_text(json.dumps(TypeAdapter(set[int]).json_schema()))
    message = weft.refusal("generate", "--model", model, "--json-schema", tmp_path / "set.json")
    assert "set.json: #/uniqueItems: this keyword can't be enforced" in message


def test_a_reply_that_is_cut_off_says_so(weft, model, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SIGN_UP))
    options = ["--json-schema", tmp_path / "schema.json", "--max-tokens", 5]
    assert "before its JSON ends" in weft.run("generate", "--model", model, *options).stderr
