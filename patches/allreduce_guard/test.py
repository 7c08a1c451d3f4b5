import pytest
import torch
import transformers
from tensorrt_llm import LLM


@pytest.mark.gpu2
def test_an_unaligned_hidden_size_falls_back(tmp_path, prompt, params):
    torch.manual_seed(0)
    shape = {"hidden_size": 130, "head_dim": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, initializer_range=0.2, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([prompt(0)]), max_new_tokens=8, eos_token_id=None)[0, -8:]

    small = {
        "max_batch_size": 2,
        "max_num_tokens": 64,
        "max_seq_len": 64,
        "kv_cache_config": {"max_tokens": 512},
    }
    with LLM(
        tmp_path, tensor_parallel_size=2, allreduce_strategy="ONESHOT", skip_tokenizer_init=True, **small
    ) as llm:
        assert list(llm.generate(prompt(0), params(end_id=0)).outputs[0].token_ids) == expected.tolist()
