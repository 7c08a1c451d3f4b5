"""Built-in processors that name tokens: `Ban`, `Bias`, `Allow` and `Prefix`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..transfer import upload
from .edits import Edits
from .rule import Context, Move, Recipe, Rule
from .token_ids import as_id_list, as_ids, as_list, check_in_vocabulary, encode

#: Up to this many places a step join the batch's edits. More stay on the device, at one kernel a request.
_MOST_BATCHED = 4096
#: The most that a bias or a penalty may add or subtract. Scaled or summed, it still fits in float32.
MAX_SHIFT = 1e20


class Ban(Recipe):
    """Never generates these: token ids, sequences of them, or strings as the tokenizer spells them.

    A sequence's last token is banned wherever the others precede it, in the prompt too.
    """

    def __init__(self, banned: Iterable[int | str | Sequence[int]]) -> None:
        self._texts: list[str] = []
        #: By the tokens that precede them.
        self._after: dict[tuple[int, ...], list[int]] = {}
        singles, what = [], f"{self.name}'s entries"
        for entry in as_list(banned, what):
            if isinstance(entry, int) or not isinstance(entry, Iterable):  # the first test is much quicker
                singles.append(entry)
            elif isinstance(entry, str):
                self._texts.append(entry)
            elif len(sequence := as_id_list(entry, what)) > 1:
                self._after.setdefault(tuple(sequence[:-1]), []).append(sequence[-1])
            elif sequence:
                singles += sequence
            else:
                raise ValueError(f"{self.name} can't ban an empty string or sequence")
        self._after = {before: sorted(set(tokens)) for before, tokens in self._after.items()}
        self._always = np.unique(as_ids(singles, what))

    def tokenized(self, tokenizer: Any) -> Recipe:
        if not self._texts:
            return self
        sequences = [[*before, token] for before, tokens in self._after.items() for token in tokens]
        return type(self)([*self._always.tolist(), *sequences, *encode(tokenizer, self._texts, self.name)])

    def bind(self, context: Context) -> Rule:
        check_in_vocabulary(max([self._always.max(initial=0), *map(max, self._after.values())]), context)
        return _Banning(self._always, self._after, context)


class _Banning(Rule):
    def __init__(self, always: np.ndarray, after: dict[tuple[int, ...], list[int]], context: Context) -> None:
        self._always, self._after = always, after
        self.most_banned = len(always) + sum(map(len, after.values()))
        many = len(always) * context.beam_width > _MOST_BATCHED
        self._on_device = upload(always, context.device) if many else None
        self._lengths = sorted(set(map(len, after)))
        #: Each beam's last tokens, as many as the longest sequence looks back.
        self._tails = [context.prompt_token_ids[-self._lengths[-1] :]] if after else []

    def advance(self, move: Move) -> None:
        if self._after:
            tails, longest = self._tails, self._lengths[-1]
            self._tails = [
                (*tails[source], token)[-longest:]
                for token, source in zip(move.tokens, move.sources, strict=True)
            ]

    def edit(self, edits: Edits, rows: range) -> None:
        if self._on_device is not None:
            edits.view(rows).index_fill_(1, self._on_device, -torch.inf)
        elif len(self._always):
            edits.ban(edits.places(rows, self._always))
        if self._after:
            places = [
                row * edits.vocab_size + token
                for row, tail in zip(rows, self._tails, strict=True)
                for length in self._lengths
                if length <= len(tail)
                for token in self._after.get(tail[-length:], ())
            ]
            if places:
                edits.ban(np.array(places, dtype=np.int64))


class Bias(Recipe):
    """Adds to logits: `{token id: bias}`, or a vector with an entry per token. -inf bans a token."""

    def __init__(self, biases: Mapping[int, float] | torch.Tensor | Sequence[float]) -> None:
        if isinstance(biases, Mapping):
            self._ids = as_ids(biases.keys(), f"{self.name}'s keys")
            self._values = np.array([float(value) for value in biases.values()], dtype=np.float32)
        else:
            vector = torch.as_tensor(biases).detach().to("cpu", torch.float32).numpy()
            if vector.shape not in ((vector.size,), (1, vector.size)):
                raise ValueError(f"{self.name} must have one entry per token, got shape {list(vector.shape)}")
            self._ids = np.flatnonzero(vector).astype(np.int64)
            self._values = vector.ravel()[self._ids]
        if not (self._values < np.inf).all():
            raise ValueError(f"{self.name} must not hold NaN or +inf")
        # float32's own extremes are the usual way to say "as much as possible".
        utmost = np.abs(self._values) == np.finfo(np.float32).max
        self._values[utmost] = np.sign(self._values[utmost]) * MAX_SHIFT
        extreme = self._values[np.isfinite(self._values) & (np.abs(self._values) > np.float32(MAX_SHIFT))]
        if len(extreme):
            raise ValueError(
                f"{self.name} must hold values from {-MAX_SHIFT:g} to {MAX_SHIFT:g}, or -inf to ban a token, "
                f"got {extreme[0]:g}"
            )

    def bind(self, context: Context) -> Rule:
        check_in_vocabulary(self._ids.max(initial=0), context)
        return _Biasing(self._ids, self._values, context)


class _Biasing(Rule):
    def __init__(self, ids: np.ndarray, values: np.ndarray, context: Context) -> None:
        self._ids = ids
        self.most_banned = int(np.isinf(values).sum())
        self._context = context
        self._is_large = len(ids) * context.beam_width > _MOST_BATCHED
        self._values = values if self._is_large else np.tile(values, context.beam_width)

    @functools.cached_property
    def _on_device(self) -> torch.Tensor:
        vector = np.zeros(self._context.vocab_size, dtype=np.float32)
        vector[self._ids] = self._values[: len(self._ids)]
        return upload(vector, self._context.device)

    def edit(self, edits: Edits, rows: range) -> None:
        if self._is_large or edits.is_few:
            edits.view(rows).add_(self._on_device)
        else:
            places = edits.places(rows, self._ids)
            edits.add(places, self._values[: len(places)])


class Allow(Recipe):
    """Generates only these token ids. Include the end token if the text may end before `max_tokens`."""

    def __init__(self, token_ids: Iterable[int]) -> None:
        self._ids = np.unique(as_ids(token_ids, "Allow's entries"))
        if not len(self._ids):
            raise ValueError("Allow needs at least one token id")

    def bind(self, context: Context) -> Rule:
        check_in_vocabulary(self._ids[-1], context)
        return _Allowing(self._ids, context)


class _Allowing(Rule):
    def __init__(self, ids: np.ndarray, context: Context) -> None:
        self._ids = ids
        self.most_banned = context.vocab_size - len(ids)
        self._on_device = None
        if len(ids) * context.beam_width > _MOST_BATCHED:
            banned = np.ones(context.vocab_size, dtype=bool)
            banned[ids] = False
            self._on_device = upload(banned, context.device)

    def edit(self, edits: Edits, rows: range) -> None:
        if self._on_device is not None:
            edits.view(rows).masked_fill_(self._on_device, -torch.inf)
        else:
            edits.keep_only(rows, edits.places(rows, self._ids))


class Prefix(Recipe):
    """Starts the answer with this string or these token ids, and leaves the rest free."""

    def __init__(self, prefix: str | Sequence[int]) -> None:
        self._text = prefix if isinstance(prefix, str) else None
        self._ids = as_ids([] if isinstance(prefix, str) else prefix, "Prefix")

    def tokenized(self, tokenizer: Any) -> Recipe:
        return Prefix(encode(tokenizer, [self._text], "Prefix")[0]) if self._text else self

    def bind(self, context: Context) -> Rule:
        check_in_vocabulary(self._ids.max(initial=0), context)
        return _Forcing(self._ids, context)


class _Forcing(Rule):
    def __init__(self, ids: np.ndarray, context: Context) -> None:
        self._remaining = ids
        self.most_banned = context.vocab_size - 1

    def advance(self, move: Move) -> None:
        self._remaining = self._remaining[1:]
        if not len(self._remaining):
            self.most_banned = 0

    def edit(self, edits: Edits, rows: range) -> None:
        if not len(self._remaining):
            return
        if edits.is_few:
            token = self._remaining.item(0)
            for others in (slice(token), slice(token + 1, None)):
                edits.logits[rows.start : rows.stop, others].fill_(-torch.inf)
        else:
            edits.keep_only(rows, edits.places(rows, self._remaining[:1]))
