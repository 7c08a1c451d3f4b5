from tensorrt_llm.decoding.processors import Ban


def test_a_built_in_processor_is_served(start, prompt, params, check):
    result = start().generate_async(prompt(0), params(1, 8, logits_processor=Ban([7])))
    check(result, prompt(0), 1, 8, suppress_tokens=[7])
