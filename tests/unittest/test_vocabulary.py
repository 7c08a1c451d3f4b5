import pytest
import tokenizers
import torch
import transformers

from tensorrt_llm_ext.beams.stop_strings import StopStrings, ending_mask
from tensorrt_llm_ext.vocabulary import Vocabulary
from tests.harness import models


def sentencepiece_style():
    pieces = ["<unk>", "▁", "▁the", "▁sea", "a", "s", "e", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("make", [lambda: models.tokenizer("llama"), sentencepiece_style])
def test_pieces_spell_the_text(make):
    tokenizer, text = make(), " the sea\n café 海"
    pieces = Vocabulary(tokenizer).pieces
    assert b"".join(pieces[token] for token in tokenizer.encode(text)) == text.encode()


@pytest.mark.parametrize("text", ["", "the", "the s", "sea sh", "海"])
def test_mask_holds_exactly_the_tokens_that_complete_a_stop_string(text):
    vocabulary, strings = Vocabulary(models.tokenizer("llama")), ("e se", "ll", "海t")
    follower = StopStrings(strings, 1, vocabulary)
    for token in vocabulary.tokenizer.encode(text):
        follower.advance([token], [0])
    mask = ending_mask(vocabulary, follower.mask_keys()[0], models.VOCAB_SIZE, torch.device("cpu"))
    right = [
        any(string.encode() in text.encode() + piece for string in strings) for piece in vocabulary.pieces
    ]
    assert any(right)
    assert mask.tolist() == right


@pytest.mark.parametrize(
    ("pieces", "count"), [([" the", " was"], 0), ([" was", " the"], 1), (["e", " ", "s"], 3)]
)
def test_tokens_that_may_begin_a_stop_string_are_undecided(pieces, count):
    vocabulary = Vocabulary(models.tokenizer("llama"))
    tokens = [vocabulary.pieces.index(piece.encode()) for piece in [" sea", *pieces]]
    assert StopStrings(("e se",), 1, vocabulary).undecided(tokens) == count
