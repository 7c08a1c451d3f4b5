import pytest


@pytest.mark.parametrize("overlap", [True, False])
def test_every_width_at_once(start, prompt, params, check, overlap):
    llm = start(max_beam_width=4, sampler_type="TorchSampler", disable_overlap_scheduler=not overlap)
    widths = [1, 2, 3, 4, 3, 1]
    results = [llm.generate_async(prompt(seed), params(width, 40)) for seed, width in enumerate(widths)]
    for seed, (width, result) in enumerate(zip(widths, results, strict=True)):
        check(result, prompt(seed), width, 40)
