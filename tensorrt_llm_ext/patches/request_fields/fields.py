"""The fields that we add to completions and chats, and what they ask of the engine."""

from __future__ import annotations

import copy
import json
from typing import Annotated, TypeVar

import pydantic
from pydantic import Field

from ...processors import Allow, Choice, registry
from ...processors.penalties import BadWords
from ...processors.rule import Recipe, Scores
from ...prompts.chat import as_plain_texts

#: Of each field, as JSON. Embeddings have a limit of their own.
MAX_FIELD_BYTES = 2 * 2**20
#: The engine's loop unpickles what these hold, and goes through some of it at each step.
_TIGHTER_LIMITS = {"logits_processors": 2**18, "bad_words": 2**16, "beam_width_array": 2**16}
MAX_PROCESSORS = 16
MAX_BAD_WORDS = 1024
_ID_LIMIT = 2**31


def _as_item(given: object) -> object:
    """A union would report each of its members' complaints."""
    if isinstance(given, str) or (
        isinstance(given, list) and all(type(id) is int and 0 <= id < _ID_LIMIT for id in given)
    ):
        return given
    raise ValueError("an item must be a string, or a list of token ids from 0 to 2**31 - 1")


def _as_word(word: str) -> str:
    if not word.strip():
        raise ValueError("a word must hold more than white space")
    return word.lstrip()


Value = TypeVar("Value")
#: Without `fail_fast`, a million bad entries would take seconds to report, with the GIL held.
ListOf = Annotated[list[Value], Field(fail_fast=True)]
TokenId = Annotated[int, Field(ge=0, lt=_ID_LIMIT)]
Item = Annotated[str | list[int], pydantic.PlainValidator(_as_item)]
Word = Annotated[str, Field(max_length=256), pydantic.AfterValidator(_as_word)]
Read = TypeVar("Read", bound="Model")


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_and_not_null(cls, given: object) -> object:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(given, dict):
            raise ValueError(f"it must be an object, whose keys may be {', '.join(keys)}")
        sent = {key: value for key, value in given.items() if value is not None}
        if (unknown := next((key for key in sent if key not in keys), None)) is not None:
            raise ValueError(f"it has no key {unknown!r:.80}. There are: {', '.join(keys)}")
        return sent

    @classmethod
    def read(cls: type[Read], given: object) -> Read:
        """Raises `ValueError`, whose message repeats none of a large value."""
        for name, value in given.items() if isinstance(given, dict) else ():
            try:
                size = len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())
            except (UnicodeError, RecursionError):
                raise ValueError(f"{name!r:.80} holds invalid Unicode, or is nested too deeply") from None
            if size > (limit := _TIGHTER_LIMITS.get(name, MAX_FIELD_BYTES)):
                raise ValueError(f"{name!r:.80} holds {size:,} bytes of JSON, and the limit is {limit:,}")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            found = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:4])
            faults = (f"{place or 'The body'}: {why.removeprefix('Value error, ')}" for place, why in found)
            raise ValueError("; ".join(faults)) from None


class Named(Model):
    name: str
    args: dict[str, object] | None = None


class FromCatalogue(Model):
    name: str
    exclude: ListOf[Item] = []
    renormalize: bool = False

    def choice(self, tokenizer: object) -> Choice:
        choice = copy.copy(registry.catalogue(self.name).tokenized(tokenizer))
        choice.scores = Scores.LOGITS if self.renormalize else Scores.FINAL_LOG_PROBS
        if_empty = f"catalogue.exclude leaves none of the {choice.catalogue.size:,} items of {self.name}"
        return choice.without(self.exclude).tokenized(tokenizer, if_empty)


class CatalogueChange(Model):
    add: ListOf[Annotated[Item, Field(min_length=1)]] = []
    remove: ListOf[Item] = []


class StructuredOutputs(Model):
    choice: (
        Annotated[ListOf[Annotated[str, Field(max_length=registry.MAX_ITEM_LENGTH)]], Field(min_length=1)]
        | None
    ) = None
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
            if not isinstance(schema, dict):
                raise ValueError(
                    "structured_outputs.json is not a JSON schema: it must be an object, in braces"
                )
            return {"type": "json", "schema": schema}
        if self.regex is not None:
            return {"type": "regex", "regex": self.regex}
        if self.grammar is not None:
            return {"type": "ebnf", "ebnf": self.grammar}
        return {"type": "json_object"} if self.json_object else None


class Fields(Model):
    logits_processors: ListOf[Named] = Field([], max_length=MAX_PROCESSORS)
    catalogue: FromCatalogue | None = None
    structured_outputs: StructuredOutputs | None = None
    allowed_token_ids: Annotated[ListOf[TokenId], Field(min_length=1)] | None = None
    bad_words: ListOf[Word] = Field([], max_length=MAX_BAD_WORDS)
    no_repeat_ngram_size: TokenId | None = None
    beam_width_array: Annotated[ListOf[Annotated[int, Field(ge=1)]], Field(min_length=1)] | None = None

    @pydantic.field_validator("catalogue", mode="before")
    @classmethod
    def _by_name_alone(cls, given: object) -> object:
        return {"name": given} if isinstance(given, str) else given

    def recipes(self, tokenizer: object) -> list[Recipe]:
        """The client's own come first, so that none can lift a constraint's bans."""
        recipes = [registry.make(entry.name, entry.args or {}) for entry in self.logits_processors]
        if self.allowed_token_ids:
            recipes.append(Allow(self.allowed_token_ids))
        if texts := self.structured_outputs and self.structured_outputs.choice:
            recipes.append(Choice(texts if tokenizer is None else as_plain_texts(tokenizer, texts)))
        if self.catalogue:
            recipes.append(self.catalogue.choice(tokenizer))
        if self.bad_words:  # as `bad`, they would be tokenized on the event loop, again for each prompt
            recipes.append(BadWords([space + word for word in self.bad_words for space in ("", " ")]))
        return recipes
