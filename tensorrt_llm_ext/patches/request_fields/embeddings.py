"""Takes the embeddings out of a request's body, and makes a prompt of them."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from ...prompts import MixedPrompt, chat_prompt
from ...prompts.encoded import decode_all

if TYPE_CHECKING:
    from ...seams.api import Server
    from ...seams.serve import Body

KEYS = ("prompt_embeds", "prompt_embeds_mask")
#: What upstream reads in the prompt's place, until the real one is put there.
_STAND_IN = [0]


def parts_in(body: Body) -> list[dict[str, object]]:
    """A chat's parts that hold embeddings. Nothing has checked the body's form yet."""
    contents = (message.get("content") for message in _dicts(body.get("messages")))
    return [part for content in contents for part in _dicts(content) if _holds_rows(part)]


def take_from_completion(body: Body) -> dict[str, object] | None:
    encoded, mask = (body.pop(key, None) for key in KEYS)
    if encoded is None:
        if mask is not None:
            raise ValueError("prompt_embeds_mask needs prompt_embeds")
        return None
    if body.get("echo"):
        raise ValueError("echo can't go with prompt_embeds, which have no text")
    token_ids, body["prompt"] = body.get("prompt") or None, _STAND_IN
    if (token_ids is None) != (mask is None) or isinstance(token_ids, str):
        raise ValueError(
            "prompt_embeds takes the place of prompt. To mix the two, send token ids as prompt, and a "
            "prompt_embeds_mask that is true where a row goes"
        )
    (rows,) = decode_all([encoded], "prompt_embeds")
    return {"prompt_embeds": rows, "prompt_embeds_mask": mask, "prompt_token_ids": token_ids}


def take_from_chat(body: Body, server: Server) -> MixedPrompt | None:
    if [key for key in KEYS if body.pop(key, None) is not None]:
        raise ValueError('A chat takes embeddings as a content part: {"type": "prompt_embeds", "data": ...}')
    if not (parts := parts_in(body)):
        return None
    if server.use_harmony or body.get("prompt_token_ids") is not None:
        raise ValueError("A prompt_embeds part can't go with prompt_token_ids, or to a gpt-oss model")
    rows = iter(decode_all([part.get("data") for part in parts], "The data of a prompt_embeds part"))
    options = {name: body[name] for name in ("tools", "documents", "add_generation_prompt") if name in body}
    try:
        messages = list(map(_with_parsed_calls, body["messages"]))
        for message, given in zip(messages, body["messages"], strict=True):
            if isinstance(content := given.get("content"), list):
                message["content"] = [next(rows) if _holds_rows(part) else _text(part) for part in content]
                given["content"] = [part for part in content if not _holds_rows(part)]
        options |= body.get("chat_template_kwargs") or {}
        template = body.get("chat_template") or getattr(server, "chat_template", None)  # 1.2 has none
        prompt = chat_prompt(server.llm.tokenizer, messages, chat_template=template, **options)
    except Exception as error:  # a template raises what it likes
        raise ValueError(f"The messages don't fit the chat template: {error}") from error
    body["prompt_token_ids"] = _STAND_IN
    return prompt


def _dicts(value: object) -> list[dict[str, object]]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _holds_rows(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "prompt_embeds"


def _text(part: object) -> object:
    if not (isinstance(part, dict) and part.get("type") == "text"):
        raise ValueError("beside prompt_embeds, a part must be of the type text")
    return part


def _with_parsed_calls(message: dict[str, Any]) -> dict[str, object]:
    """Clients send a tool call's arguments as text, and templates take an object."""
    calls = []
    for call in message.get("tool_calls") or ():
        given = call["function"].get("arguments") or {}
        arguments = json.loads(given) if isinstance(given, str) else given
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | ({"tool_calls": calls} if calls else {})
