import pytest
import tokenizers
import transformers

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
