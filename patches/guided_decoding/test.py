import re

from tensorrt_llm.sampling_params import GuidedDecodingParams


def test_every_beam_matches_the_pattern(start, prompt, params):
    llm = start(max_beam_width=4, sampler_type="TorchSampler")
    guide = GuidedDecodingParams(regex="[a-c]{3}-[0-9]{2}")
    result = llm.generate(prompt(0), params(4, 12, ignore_eos=False, guided_decoding=guide))
    texts = {output.text for output in result.outputs}
    assert len(texts) == 4
    assert all(re.fullmatch(guide.regex, text) for text in texts)
