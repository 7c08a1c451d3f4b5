import pytest


def test_odd_fields_leave_the_engine_serving(start, prompt, params, check):
    llm = start()
    with pytest.raises(Exception, match="empty string"):
        llm.generate_async(prompt(0), params(stop=["", "x"], ignore_eos=False)).result(timeout=20)
    check(llm.generate_async(prompt(1), params(temperature=1e-38)), prompt(1))
