import json

from tensorrt_llm.decoding.processors.json_states import json_states
from tensorrt_llm.decoding.processors.regex_states import RegexStates


def test_a_pattern_forgets_only_what_it_cannot_tell_apart():
    states = RegexStates("[a-c]+[0-9]x", longest_token=8)
    one, other, further = (states.after(states.start, text) for text in (b"a", b"bcb", b"a1"))
    assert one == other != further


def test_a_schema_forgets_free_strings_and_keeps_choices():
    schema = {"type": "object", "properties": {"free": {"type": "string"}, "word": {"enum": ["ab", "ba"]}}}
    states = json_states("json", json.dumps(schema), "llguidance")
    assert states.after(states.start, b'{"free":"a') == states.after(states.start, b'{"free":"bb')
    assert states.after(states.start, b'{"word":"a') != states.after(states.start, b'{"word":"b')
