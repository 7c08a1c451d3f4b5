from tensorrt_llm.decoding.processors import Grammar, JsonSchema, Regex


def test_the_beams_are_the_texts_that_a_constraint_allows(start, prompt, params):
    llm = start(max_beam_width=2)

    def texts(constraint):
        result = llm.generate(prompt(0), params(2, ignore_eos=False, logits_processor=constraint))
        return {output.text for output in result.outputs}

    assert texts(Regex("a[bc]")) == {"ab", "ac"}
    assert texts(JsonSchema({"enum": [1, 2]}, compact=True)) == {"1", "2"}
    assert texts(Grammar('root ::= "x" | "yz"')) == {"x", "yz"}
