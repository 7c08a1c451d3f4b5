"""What several patches do to an output's text, on the caller's side."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import Output, Result


def prepend(prompt: list[int], output: Output, result: Result) -> None:
    params, generated = result.sampling_params, output.token_ids
    output.token_ids = prompt + generated
    if params.detokenize and result.tokenizer is not None:
        cut = len(decode(generated, result)) - len(output.text)  # from a stop string on
        text = decode(output.token_ids, result)
        output.text = text[: len(text) - cut]


def decode(token_ids: list[int], result: Result) -> str:
    params = result.sampling_params
    assert result.tokenizer is not None
    return result.tokenizer.decode(
        token_ids,
        skip_special_tokens=params.skip_special_tokens,
        spaces_between_special_tokens=params.spaces_between_special_tokens,
    )
