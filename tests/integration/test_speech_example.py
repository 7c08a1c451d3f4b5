import runpy
import wave

import numpy as np
import pytest

from tensorrt_llm_ext.prompts import chat_prompt
from tests.harness import hosts, models
from tests.harness.requests import Request
from tests.integration.embedding_prompts import assert_served, expected


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(hosts.ROOT / "examples" / "speech_prompt.py"))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Half a second of noise."""
    path = str(tmp_path_factory.mktemp("speech") / "noise.wav")
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).integers(-9000, 9000, 8000, dtype="<i2").tobytes())
    return path


@pytest.fixture(scope="module")
def prompt(example, recording):
    rows = example["speech_rows"](example["read_audio"](recording))
    assert rows.shape == (25, 576)
    message = {"role": "user", "content": ["Transcribe this: ", rows]}
    return chat_prompt(models.tokenizer("smollm2"), [message])


def test_the_example_equals_transformers(example, recording, prompt, capsys):
    token_ids = example["main"](
        ["--audio", recording, "--max-tokens", "6", "--model", models.path("smollm2")]
    )
    assert token_ids == expected("smollm2", Request(prompt, max_tokens=6))[0].token_ids
    assert "untrained" in capsys.readouterr().out


def test_its_prompt_equals_transformers_on_tensorrt_llm(trtllm_host, engines, prompt):
    limits = {
        "max_beam_width": 2,
        "max_num_tokens": 80,
        "max_seq_len": 80,
        "kv_cache_config": {"max_tokens": 512},
    }
    engine = engines.get(trtllm_host, "smollm2", cuda_graph_config={"batch_sizes": [1]}, **limits)
    assert_served(engine, [Request(prompt, 2, max_tokens=4)], "smollm2")
