from tensorrt_llm.decoding.processors import Boost, Choice, StateMachine


def test_beams_follow_the_trie(start, prompt, params):
    llm = start(max_beam_width=2)

    def outputs(processor):
        return llm.generate(prompt(0), params(2, ignore_eos=False, logits_processor=processor)).outputs

    assert {output.text for output in outputs(Choice(["yes", "no"]))} == {"yes", "no"}
    machine = StateMachine({"start": {5: "middle", 6: "middle"}, "middle": {7: "end"}, "end": {}})
    assert sorted(list(output.token_ids[:2]) for output in outputs(machine)) == [[5, 7], [6, 7]]
    assert outputs(Boost(["cats"], bonus=50.0))[0].text == "catscats"
