"""Retrieves from a catalogue of 100,000 titles: each beam spells one, ranked by the model's own probability.
A second request leaves out the titles that the first one found.

On a GPU, import `tensorrt_llm_ext` first and take `LLM` and `SamplingParams` from `tensorrt_llm`.
"""

import itertools

from tensorrt_llm_ext.embedded import LLM, SamplingParams
from tensorrt_llm_ext.processors import Choice

COLOURS = ["Red", "Blue", "Green", "Black", "White", "Yellow", "Grey", "Brown", "Pink", "Orange"]
MATERIALS = ["wool", "cotton", "leather", "silk", "linen", "nylon", "denim", "rubber", "canvas", "fleece"]
GOODS = ["scarf", "jacket", "boots", "hat", "gloves", "shirt", "bag", "socks", "belt", "coat"]
CATALOGUE = [
    f"{colour} {material} {good}, size {size}"
    for colour, material, good, size in itertools.product(COLOURS, MATERIALS, GOODS, range(1, 101))
]
PROMPT = """Query: a hat of green cotton in 7
Product:
Green cotton hat, size 7

Query: {query}
Product:
"""

# Make it once: its trie is built at the first request, and kept.
TITLES = Choice(CATALOGUE, renormalize=False)


def retrieve(llm, query="boots of black leather in 42", seen=()):
    params = SamplingParams(max_tokens=16, use_beam_search=True, n=4, logits_processor=TITLES.without(seen))
    outputs = llm.generate(PROMPT.format(query=query), params, use_tqdm=False).outputs
    return [(output.cumulative_logprob, output.text) for output in outputs]


if __name__ == "__main__":
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_beam_width=4) as llm:
        seen = []
        for page in (1, 2):
            for logprob, title in retrieve(llm, seen=seen):
                print(f"page {page} {logprob:7.2f}  {title}")
                seen.append(title)
