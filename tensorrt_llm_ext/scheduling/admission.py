"""What an engine can ever hold, and the refusal of requests that exceed it."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from ..beams.options import check_width

_MORE_CACHE = "raise kv_cache_config.max_tokens or its free_gpu_memory_fraction"


@dataclass(frozen=True)
class Pool:
    """The cache blocks of the layers that have one attention window."""

    blocks: int
    block_size: int
    window: int
    #: The most tokens that are reserved for a sequence which slides through the window.
    reach: int
    reuses_blocks: bool

    def blocks_needed(self, prompt_len: int, new_tokens: int, width: int) -> int:
        """All that a request may hold at once. Its beams share the prompt's full blocks."""
        size, length = self.block_size, prompt_len + new_tokens
        prompt_blocks, per_beam = -(-prompt_len // size), -(-min(length, self.reach) // size)
        if length > self.window:  # it takes its next block before it gives up the oldest
            per_beam = max(prompt_blocks, per_beam + (length > per_beam * size))
        # With block reuse each beam has its own last prompt block, even a full one.
        shared = prompt_blocks - 1 if self.reuses_blocks else prompt_len // size
        return shared + (per_beam - shared) * width


@dataclass(frozen=True)
class Capacity:
    max_beam_width: int
    max_num_tokens: int
    max_seq_len: int
    #: The most tokens of a prompt and its answer. A small cache brings it below `max_seq_len`.
    max_length: int
    #: Sequences that can be active together.
    max_sequences: int
    #: The step by which prompts are cut into chunks. None without chunked prefill.
    chunk_unit: int | None = None
    pools: tuple[Pool, ...] = ()
    #: The length past which the cache drops blocks, which beams must stay within.
    sliding_window: int | None = None
    #: The feature, if any, with which beam search would give wrong tokens.
    bars_beams: str | None = None

    def max_new_tokens(self, prompt_len: int, max_tokens: int | None, width: int, sequences: int = 1) -> int:
        """`max_tokens`, cut at the end of the window; for None, as many as fit.

        Raises `ValueError` if the request could never run. `sequences` counts its independent samples.
        """
        self.check_shape(prompt_len, width, sequences)
        count = self.max_length - prompt_len
        if max_tokens is None:
            counts = range(1, count + 1)
            count = max(1, bisect.bisect(counts, False, key=lambda n: not self.fits(prompt_len, n, width)))
        else:
            count = min(count, max_tokens)
        if shortage := self._shortage(prompt_len, count, width):
            raise ValueError(shortage)
        return count

    def check_shape(self, prompt_len: int, width: int, sequences: int = 1) -> None:
        """The checks of `max_new_tokens` that leave the cache's blocks aside."""
        self._check_prompt(prompt_len)
        self._check_rows(width, sequences)

    def fits(self, prompt_len: int, new_tokens: int, width: int) -> bool:
        return self._shortage(prompt_len, new_tokens, width) is None

    def _check_prompt(self, prompt_len: int) -> None:
        if prompt_len >= max(self.max_length, self.max_seq_len):
            raise ValueError(prompt_too_long(prompt_len, self.max_seq_len))
        if prompt_len >= self.max_length:
            raise ValueError(
                f"The prompt has {prompt_len} tokens, but the KV cache holds {self.max_length}, and has cut "
                f"max_seq_len {self.max_seq_len} to that. Shorten the prompt, or {_MORE_CACHE}."
            )
        if prompt_len > self.max_num_tokens and (self.chunk_unit or prompt_len) > self.max_num_tokens:
            remedy = (
                f"Raise max_num_tokens to {self.chunk_unit} or more, the size of the smallest chunk."
                if self.chunk_unit
                else "Raise max_num_tokens, or set enable_chunked_prefill=True."
            )
            raise ValueError(
                f"The prompt has {prompt_len} tokens, more than max_num_tokens {self.max_num_tokens}. "
                + remedy
            )

    def _check_rows(self, width: int, sequences: int) -> None:
        check_width(width, self.max_beam_width)
        if width > 1 and self.bars_beams:
            raise ValueError(
                f"Beam search (width {width}) can't be served with {self.bars_beams}: a beam would not read "
                "its own history. Send the request without use_beam_search."
            )
        if width > self.max_num_tokens:
            raise ValueError(
                f"Request beam width {width} is above max_num_tokens {self.max_num_tokens}: each beam feeds "
                "one token to a pass. Raise max_num_tokens."
            )
        if sequences > self.max_sequences:
            raise ValueError(
                f"The request asks for {sequences} sequences, but the engine runs {self.max_sequences} at a "
                "time. Lower n and best_of, or raise max_batch_size."
            )

    def _shortage(self, prompt_len: int, new_tokens: int, width: int) -> str | None:
        size = f"a prompt of {prompt_len}, and {new_tokens} new tokens at width {width}"
        if width > 1 and self.sliding_window and prompt_len + new_tokens > self.sliding_window:
            return (
                f"The request ({size}) would outgrow the sliding attention window of {self.sliding_window} "
                "tokens, which beams can't. Lower max_tokens, send it without use_beam_search, or raise "
                "kv_cache_config.max_attention_window."
            )
        for pool in self.pools:
            if (needed := pool.blocks_needed(prompt_len, new_tokens, width)) > pool.blocks:
                return (
                    f"The request needs {needed * pool.block_size} tokens of KV cache ({size}, in blocks of "
                    f"{pool.block_size}), but the cache holds {pool.blocks * pool.block_size}. Lower "
                    f"max_tokens or the width, or {_MORE_CACHE}."
                )
        return None


def prompt_too_long(prompt_len: int, max_seq_len: int) -> str:
    return (
        f"The prompt has {prompt_len} tokens, which leaves none to generate within max_seq_len "
        f"{max_seq_len}. Shorten the prompt, or raise max_seq_len."
    )
