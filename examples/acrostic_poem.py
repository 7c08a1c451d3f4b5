"""A poem form as a stateful processor: an acrostic, with a set number of words in each line.

On a GPU, import `tensorrt_llm_ext` first and take `LLM` and `SamplingParams` from `tensorrt_llm`.
"""

import math
import re

from tensorrt_llm_ext.embedded import LLM, SamplingParams
from tensorrt_llm_ext.processors import Processor


class Acrostic(Processor):
    """The lines' first letters spell `word`. Each word is one token, and none comes twice."""

    def __init__(self, tokenizer, word, words_per_line):
        texts = tokenizer.batch_decode([[token] for token in range(tokenizer.vocab_size)])

        def matching(pattern):
            return [token for token, text in enumerate(texts) if re.fullmatch(pattern, text)]

        self.openers = [matching(f"{letter}[a-z]+") for letter in word.upper()]
        self.words, self.newline = matching(" [a-z]{2,}"), matching("\n")
        self.end = [tokenizer.eos_token_id]
        self.words_per_line = words_per_line

    def start(self, context):
        return 0, 0, frozenset()  # the line, the words in it, and the words that this beam has used

    def advance(self, state, token):
        line, words, used = state
        return (line + 1, 0, used) if token in self.newline else (line, words + 1, used | {token})

    def apply(self, state, logits):
        line, words, used = state
        if words == self.words_per_line:
            allowed = self.newline if line + 1 < len(self.openers) else self.end
        else:
            allowed = [token for token in (self.words if words else self.openers[line]) if token not in used]
        kept = logits[allowed]
        logits.fill_(-math.inf)
        logits[allowed] = kept


def compose(llm, word="sea", words_per_line=5):
    messages = [{"role": "user", "content": f"Write a short poem about the {word}."}]
    prompt = llm.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    form = Acrostic(llm.tokenizer, word, words_per_line)
    params = SamplingParams(
        max_tokens=len(word) * (words_per_line + 1),
        use_beam_search=True,
        n=1,
        best_of=4,
        logits_processor=form,
    )
    return llm.generate(prompt, params, use_tqdm=False).outputs[0].text


if __name__ == "__main__":
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_beam_width=4) as llm:
        print(compose(llm))
