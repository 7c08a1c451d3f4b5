import pytest


def never_repeat(request_id, logits, token_ids, stream, client_id):
    for row, history in zip(logits.view(len(token_ids), -1), token_ids, strict=True):
        row[history] = -float("inf")


def broken(request_id, logits, token_ids, stream, client_id):
    raise ArithmeticError("on purpose")


def test_each_beam_is_processed_with_its_own_history(start, prompt, params, check):
    llm = start(max_beam_width=4, sampler_type="TorchSampler")
    result = llm.generate_async(prompt(0), params(4, 30, logits_processor=never_repeat))
    check(result, prompt(0), 4, 30, no_repeat_ngram_size=1, renormalize_logits=True)


def test_a_processor_that_raises_ends_only_its_request(start, prompt, params, check):
    llm = start()
    neighbour = llm.generate_async(prompt(0), params(1, 30))
    with pytest.raises(Exception, match="on purpose"):
        llm.generate_async(prompt(1), params(logits_processor=broken)).result(timeout=120)
    check(neighbour, prompt(0), 1, 30)
