from tensorrt_llm.decoding.processors import Allow, Ban, Bias, Prefix


def test_each_rule_holds_for_every_beam(start, prompt, params):
    llm = start(max_beam_width=4)

    def beams(*processors):
        result = llm.generate(prompt(0), params(4, logits_processor=list(processors)))
        return [list(output.token_ids) for output in result.outputs]

    favourite = beams()[0][0]
    assert not any(favourite in beam for beam in beams(Ban([favourite])))
    assert {token for beam in beams(Allow([5, 6])) for token in beam} <= {5, 6}
    assert beams(Bias({9: 1000.0}))[0] == [9] * 8
    assert [beam[:2] for beam in beams(Prefix([3, 4]))] == [[3, 4]] * 4
