"""One engine serves a plain request and beam requests of two widths at the same time.

With TensorRT-LLM, `import tensorrt_llm_ext` and take `LLM` and `SamplingParams` from `tensorrt_llm` instead.
"""

from tensorrt_llm_ext.embedded import LLM, SamplingParams

WIDTHS = {"The capital of France is": 1, "The best way to learn Python is": 2, "Once upon a time,": 4}

if __name__ == "__main__":
    llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_beam_width=8)
    params = [
        SamplingParams(max_tokens=12, n=width, use_beam_search=width > 1, logprobs=0)
        for width in WIDTHS.values()
    ]
    for result in llm.generate(list(WIDTHS), params):
        print(f"\n{result.prompt!r}, width {len(result.outputs)}")
        for output in result.outputs:
            print(f"  {output.cumulative_logprob:7.2f}  {output.text!r}")
