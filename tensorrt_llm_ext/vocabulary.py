"""The bytes that each token adds to a text."""

from __future__ import annotations

import bisect
import functools
import json
import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """A Hugging Face tokenizer, with what matching text against its tokens needs. Built on first use."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """By token id. A piece may hold part of a character."""
        tokenizer = self.tokenizer
        ids = tokenizer.get_vocab()
        added = tokenizer.get_added_vocab()
        to_bytes = self._byte_level if _is_byte_level(tokenizer) else self._in_context
        pieces = [b""] * (max(ids.values()) + 1)
        for token, token_id in ids.items():
            pieces[token_id] = (
                token if isinstance(token, bytes) else token.encode() if token in added else to_bytes(token)
            )
        return pieces

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        """The tokens that `skip_special_tokens` leaves out."""
        added = self.tokenizer.added_tokens_decoder
        return frozenset((*self.tokenizer.all_special_ids, *(i for i in added if added[i].special)))

    def starting_with(self, text: bytes) -> list[int]:
        ordered = self._ids_by_piece
        start = bisect.bisect_left(ordered, text, key=self.pieces.__getitem__)
        end = bisect.bisect_right(ordered, text, start, key=lambda token: self.pieces[token][: len(text)])
        return ordered[start:end]

    @functools.cached_property
    def _ids_by_piece(self) -> list[int]:
        return sorted(range(len(self.pieces)), key=self.pieces.__getitem__)

    def _byte_level(self, token: str) -> bytes:
        alphabet = _byte_alphabet()
        return b"".join(alphabet.get(character) or character.encode() for character in token)

    def _in_context(self, token: str) -> bytes:
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        # Decoders drop the leading space of a text's first token, so decode it second.
        return self.tokenizer.convert_tokens_to_string(["a", token])[1:].encode()


def _is_byte_level(tokenizer: Any) -> bool:
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if decoder is None:
        return hasattr(tokenizer, "byte_decoder")
    description = json.loads(decoder.__getstate__())
    return any(step["type"] == "ByteLevel" for step in description.get("decoders", [description]))


@functools.cache
def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells printable Latin-1 bytes as themselves, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)).difference(printable))
    spelling = {chr(byte): byte for byte in printable} | {
        chr(0x100 + i): byte for i, byte in enumerate(others)
    }
    return {character: bytes([byte]) for character, byte in spelling.items()}
