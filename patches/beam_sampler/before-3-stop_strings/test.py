import pytest
import transformers
from tensorrt_llm.decoding.beams.stop_strings import StopStrings, Text
from tensorrt_llm.decoding.vocabulary import Vocabulary


@pytest.mark.parametrize(("min_tokens", "expected"), [(0, "aaé"), (3, "aaéxaé")])
def test_a_text_ends_on_the_token_that_completes_a_stop_string(model_dir, min_tokens, expected):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir)
    text = Text(StopStrings(["aé"], Vocabulary(tokenizer), True, min_tokens))
    tokens = tokenizer.encode("aaéxaéy")
    last = next(index for index, token in enumerate(tokens) if text.append(token))
    assert tokenizer.decode(tokens[: last + 1]) == expected
