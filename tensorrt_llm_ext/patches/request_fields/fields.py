"""The fields that we add to completions and chats, and what they ask of the engine."""

from __future__ import annotations

import copy
import json
from typing import Annotated, TypeVar

import pydantic
from pydantic import Field

from ...processors import Allow, Choice, registry
from ...processors.rule import Recipe, Scores

#: Of each field, as JSON. Embeddings have a limit of their own.
MAX_FIELD_BYTES = 2 * 2**20
MAX_PROCESSORS = 16
MAX_BAD_WORDS = 1024

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Item = Annotated[str, Field(min_length=1)] | Annotated[list[TokenId], Field(min_length=1)]
Read = TypeVar("Read", bound="Model")


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, defer_build=True)

    @classmethod
    def read(cls: type[Read], given: object) -> Read:
        """Raises `ValueError`, whose message repeats none of a large value."""
        for name, value in given.items() if isinstance(given, dict) else ():
            try:
                size = len(json.dumps([name, value], ensure_ascii=False, separators=(",", ":")).encode())
            except (UnicodeError, RecursionError):
                raise ValueError(f"{name!r} holds invalid Unicode, or is nested too deeply") from None
            if size > MAX_FIELD_BYTES:
                raise ValueError(f"{name} holds {size:,} bytes of JSON, and the limit is {MAX_FIELD_BYTES:,}")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:4])
            raise ValueError("; ".join(faults)) from None


class Named(Model):
    name: str
    args: dict[str, object] | None = None


class FromCatalogue(Model):
    name: str
    exclude: list[Item] = []
    renormalize: bool = False

    def choice(self, tokenizer: object) -> Choice:
        choice = copy.copy(registry.catalogue(self.name).tokenized(tokenizer))
        choice.scores = Scores.LOGITS if self.renormalize else Scores.FINAL_LOG_PROBS
        return choice.without(self.exclude)


class CatalogueChange(Model):
    add: list[Item] = []
    remove: list[Item] = []


class StructuredOutputs(Model):
    choice: Annotated[list[str], Field(min_length=1)] | None = None
    regex: str | None = None
    json_: dict[str, object] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    grammar: str | None = None

    @pydantic.model_validator(mode="after")
    def _has_one(self) -> StructuredOutputs:
        if sum(value not in (None, False) for _, value in self) != 1:
            raise ValueError("give exactly one of choice, regex, json, json_object and grammar")
        return self

    def response_format(self) -> dict[str, object] | None:
        """The same in upstream's words, so that a reasoning parser wraps it. None for a choice."""
        if self.json_ is not None:
            try:
                schema = json.loads(self.json_) if isinstance(self.json_, str) else self.json_
            except (ValueError, RecursionError) as error:
                raise ValueError(f"structured_outputs.json is not valid JSON: {error}") from None
            return {"type": "json", "schema": schema}
        if self.regex is not None:
            return {"type": "regex", "regex": self.regex}
        if self.grammar is not None:
            return {"type": "ebnf", "ebnf": self.grammar}
        return {"type": "json_object"} if self.json_object else None


class Fields(Model):
    logits_processors: list[Named] = Field([], max_length=MAX_PROCESSORS)
    catalogue: FromCatalogue | None = None
    structured_outputs: StructuredOutputs | None = None
    allowed_token_ids: Annotated[list[TokenId], Field(min_length=1)] | None = None
    bad_words: list[Annotated[str, Field(pattern=r"\S", max_length=256)]] = Field(
        [], max_length=MAX_BAD_WORDS
    )
    no_repeat_ngram_size: TokenId | None = None
    beam_width_array: Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1)] | None = None

    @pydantic.field_validator("catalogue", mode="before")
    @classmethod
    def _by_name_alone(cls, given: object) -> object:
        return {"name": given} if isinstance(given, str) else given

    def recipes(self, tokenizer: object) -> list[Recipe]:
        """The client's own come first, so that none can lift a constraint's bans."""
        recipes = [registry.make(entry.name, entry.args or {}) for entry in self.logits_processors]
        if self.allowed_token_ids:
            recipes.append(Allow(self.allowed_token_ids))
        if self.structured_outputs and self.structured_outputs.choice:
            recipes.append(Choice(self.structured_outputs.choice))
        if self.catalogue:
            recipes.append(self.catalogue.choice(tokenizer))
        return recipes

    def banned(self) -> list[str]:
        """A word has other tokens after a space."""
        return [space + word.lstrip() for word in self.bad_words for space in ("", " ")]
