"""What an engine's tokens add to the text that a user is given, indexed for stop strings."""

from __future__ import annotations

import weakref

import numpy as np

from ..vocabulary import Vocabulary

_WINDOW = 8  # the bytes of a uint64


class TokenTexts:
    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizer = vocabulary.tokenizer
        self.pieces = pieces = vocabulary.pieces
        self.special = vocabulary.special_ids
        word = next(
            (token for token, piece in enumerate(pieces) if piece[:1] == b" " and piece[1:].isalpha()), None
        )
        #: Whether a text's first token loses its leading space, as with SentencePiece.
        self.drops_first_space = word is not None and not tokenizer.decode([word]).startswith(" ")

        lengths = np.array(list(map(len, pieces)), dtype=np.int32)
        self.longest = int(lengths.max())
        # For each byte of each piece, in the order of the window that starts there: its token, and how many
        # bytes the piece has from there on.
        joined = b"".join(pieces)
        windows = np.ndarray(len(joined), ">u8", joined + bytes(_WINDOW), strides=(1,)).astype(np.uint64)
        order = windows.argsort().astype(np.int32)
        self._windows = windows[order]
        self._tokens = np.arange(len(pieces), dtype=np.int32).repeat(lengths)[order]
        self._room = lengths.cumsum(dtype=np.int32)[self._tokens] - order

    def piece(self, token: int, skips_special: bool, is_first: bool) -> bytes:
        if token >= len(self.pieces) or (skips_special and token in self.special):  # logits may be padded
            return b""
        return self.pieces[token].removeprefix(b" ") if is_first else self.pieces[token]

    def containing(self, text: bytes, is_first: bool) -> np.ndarray:
        """Token ids, which may repeat."""
        low, high = (
            np.uint64(int.from_bytes(text[:_WINDOW].ljust(_WINDOW, fill), "big")) for fill in (b"\0", b"\xff")
        )
        found = slice(self._windows.searchsorted(low), self._windows.searchsorted(high, "right"))
        tokens = self._tokens[found][self._room[found] >= len(text)]
        if len(text) > _WINDOW or (is_first and text.startswith(b" ")):
            exact = [
                token for token in np.unique(tokens).tolist() if text in self.piece(token, False, is_first)
            ]
            return np.array(exact, dtype=np.int32)
        return tokens


_built: weakref.WeakKeyDictionary[Vocabulary, TokenTexts] = weakref.WeakKeyDictionary()


def token_texts(vocabulary: Vocabulary) -> TokenTexts:
    """Built once, on the host, and dropped with the engine's vocabulary."""
    if vocabulary not in _built:
        _built[vocabulary] = TokenTexts(vocabulary)
    return _built[vocabulary]
