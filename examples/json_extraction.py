"""Extracts a record from a sentence. Every beam is valid JSON, so the runners-up are usable too.

On a GPU, import `tensorrt_llm_ext` first and take `LLM` and `SamplingParams` from `tensorrt_llm`.
"""

import json

from tensorrt_llm_ext.embedded import LLM, SamplingParams
from tensorrt_llm_ext.processors import JsonSchema

TEXT = "Ada Lovelace, who is 36 years old, lives in London."
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 16},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}


def extract(llm):
    messages = [{"role": "user", "content": f"Give the name, age and city as JSON: {TEXT}"}]
    prompt = llm.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    params = SamplingParams(
        max_tokens=48, use_beam_search=True, n=3, logits_processor=JsonSchema(SCHEMA, compact=True)
    )
    outputs = llm.generate(prompt, params, use_tqdm=False).outputs
    return [(out.cumulative_logprob, json.loads(out.text)) for out in outputs if out.finish_reason == "stop"]


if __name__ == "__main__":
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_beam_width=4) as llm:
        for logprob, record in extract(llm):
            print(f"{logprob:7.2f}  {json.dumps(record)}")
