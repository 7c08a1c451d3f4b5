"""Shared-prompt attention against float32 torch: on CUDA, and for a few cases in Triton's interpreter.

    compute-sanitizer python -m pytest tests/unittest/test_shared_prompt.py -k equals_the_reference

with PYTORCH_NO_CUDA_MEMORY_CACHING=1 checks the same cases for bad accesses.
"""

import sys
import tempfile
from dataclasses import dataclass, replace

import pytest
import torch

triton = pytest.importorskip("triton")

from tensorrt_llm_ext.kernels.shared_prompt import (  # noqa: E402
    AttentionShape,
    Beams,
    PagedCache,
    SharedPromptAttention,
)
from tests.unittest.interpreter import prepare_interpreter, run_interpreted  # noqa: E402

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
FP8, UNWRITTEN = torch.float8_e4m3fn, 7.0
#: (width, shared tokens, own tokens with the new one). Rows that share nothing aren't beams.
MIXED = [(1, 0, 9), (3, 300, 1), (2, 1, 40), (2, 0, 3), (5, 64, 2), (1, 33, 31)]


@dataclass
class Case:
    heads: int
    kv_heads: int
    head_size: int
    requests: list
    block: int = 32
    rotary_size: int = 0
    neox: bool = True
    fp8: bool = False
    #: Of the queries. A large one leaves all the weight on a few keys.
    spread: float = 2

    def shape(self, dtype):
        sizes = self.heads, self.kv_heads, self.head_size, self.block
        return AttentionShape(*sizes, dtype, FP8 if self.fp8 else dtype, self.rotary_size, self.neox)


CASES = {
    "mixed": Case(4, 2, 64, MIXED, rotary_size=64),
    "groups_of_7": Case(7, 1, 64, [(11, 290, 3)], block=16, rotary_size=24, neox=False),
    "fp8": Case(4, 2, 64, [(2, 70, 5)], rotary_size=32, fp8=True),
    "no_groups": Case(12, 12, 64, MIXED, block=1),
    "groups_of_64": Case(64, 1, 128, MIXED, block=128, rotary_size=96),
    "head_size_256": Case(8, 4, 256, MIXED, block=64, rotary_size=256),
    "fp8_head_size_256": Case(8, 1, 256, MIXED, fp8=True),
    "fp8_wide": Case(32, 8, 128, [(40, 1025, 34), *MIXED], rotary_size=128, fp8=True),
    "wide": Case(16, 8, 128, [(129, 1000, 4), *MIXED, (512, 127, 2)], rotary_size=128),
    "long": Case(16, 8, 128, [(2, 20001, 700), (4, 5, 1)], rotary_size=128),
    "more_spans_than_workers": Case(
        16, 8, 128, [(2, 1 + 7 * i, 1 + i % 5) for i in range(90)], rotary_size=128
    ),
    "peaked": Case(16, 8, 128, MIXED, rotary_size=128, spread=40),
}


class Pass:
    """Random inputs in upstream's layout. Blocks are shuffled, and all that isn't written is NaN."""

    def __init__(self, case, dtype, device):
        torch.manual_seed(0)
        self.case, self.beams, lengths, tables, blocks = case, [], [], [], 0
        columns = max(shared + own for _, shared, own in case.requests) // case.block + 1
        for width, shared, own in case.requests:
            if shared:
                self.beams.append(Beams(len(lengths), width, shared))
            full, used = shared // case.block, -(-(shared + own) // case.block)
            table = torch.full((width, columns), -1)
            table[:, :full] = blocks + torch.arange(full)
            table[:, full:used] = blocks + full + torch.arange(width * (used - full)).view(width, -1)
            blocks += full + width * (used - full)
            tables.append(table)
            lengths += [shared + own] * width
        table = torch.cat(tables)[:, None]
        offsets = torch.randperm(2 * blocks)[2 * table + torch.arange(2)[:, None]].where(table >= 0, 2**30)
        self.offsets, self.lengths = offsets.int().to(device), lengths
        self.unit = 0.05 if case.fp8 else 1.0

        pool = torch.full((2 * blocks, case.kv_heads, case.block, case.head_size), torch.nan, device=device)
        row = 0
        for width, shared, own in case.requests:
            cached = torch.randn(2, width, shared + own - 1, case.kv_heads, case.head_size, device=device)
            cached[:, :, :shared] = cached[:, :1, :shared].clone()
            pool[self.cells(row, width, torch.arange(shared + own - 1))] = cached / self.unit
            row += width
        self.pool = pool.to(case.shape(dtype).cache_dtype)
        sizes = [heads * case.head_size for heads in (case.heads, case.kv_heads, case.kv_heads)]
        self.qkv = torch.randn(row, sum(sizes), device=device).to(dtype).split(sizes, dim=1)
        self.qkv[0].mul_(case.spread)
        angles = torch.rand(max(lengths), case.rotary_size // 2, device=device) * 7
        self.cos_sin = torch.stack((angles.cos(), angles.sin()), dim=-1)
        self.output = torch.full((row, sizes[0]), UNWRITTEN, dtype=dtype, device=device)
        lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.cache = PagedCache(
            self.pool, self.pool, self.offsets, lengths, torch.tensor([self.unit]).to(device)
        )

    def cells(self, row, width, positions):
        """Indexes the pool as [key or value, beam, position, head, size]."""
        positions = positions.to(self.offsets.device)
        blocks = self.offsets[row : row + width, :, positions // self.case.block].transpose(0, 1)
        return blocks.long(), slice(None), positions % self.case.block

    def run(self, attention):
        attention(*self.qkv, self.output, self.cache, self.case.head_size**-0.5, self.cos_sin)

    def rotate(self, heads, position):
        size = self.case.rotary_size
        halves = (slice(0, size // 2), slice(size // 2, size))
        first, second = halves if self.case.neox else (slice(0, size, 2), slice(1, size, 2))
        (cos, sin), rotated = self.cos_sin[position].unbind(-1), heads.clone()
        rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
        rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return rotated

    def check(self, before, beams):
        """The new keys and values are checked first, and then attended to as they were rounded."""
        case, pool, expected_pool = self.case, self.pool.float(), before.float()
        expected = torch.zeros_like(self.output, dtype=torch.float32)
        for row, width, _ in beams:
            length = self.lengths[row]
            query, key, value = (each[row : row + width].view(width, -1, case.head_size) for each in self.qkv)
            newest = self.cells(row, width, torch.tensor([length - 1]))
            new = torch.stack((self.rotate(key, length - 1), value))[:, :, None].float() / self.unit
            torch.testing.assert_close(pool[newest], new, rtol=torch.finfo(self.pool.dtype).eps, atol=2e-3)
            expected_pool[newest] = pool[newest]
            keys, values = pool[self.cells(row, width, torch.arange(length))] * self.unit
            query = self.rotate(query, length - 1).float().unflatten(1, (case.kv_heads, -1))
            weights = (torch.einsum("bhgd,bthd->bhgt", query, keys) * case.head_size**-0.5).softmax(dim=-1)
            expected[row : row + width] = torch.einsum("bhgt,bthd->bhgd", weights, values).flatten(1)
        torch.testing.assert_close(pool, expected_pool, rtol=0, atol=0, equal_nan=True)
        errors = (self.output - expected).view(-1, case.head_size).norm(dim=1)
        assert (
            errors <= expected.view(-1, case.head_size).norm(dim=1) * torch.finfo(self.output.dtype).eps
        ).all()


def compare(case, dtype, device):
    inputs = Pass(case, dtype, device)
    attention = SharedPromptAttention(case.shape(dtype), len(inputs.output), device)
    attention.plan(inputs.beams)
    before = inputs.pool.clone()
    inputs.run(attention)
    inputs.check(before, inputs.beams)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_equals_the_reference(name, dtype):
    compare(CASES[name], dtype, torch.device("cuda"))


def test_equals_the_reference_in_the_interpreter():
    run_interpreted(__file__, "mixed", "groups_of_7", "fp8", "embedded")


def compare_embedded(device):
    """Rounding may change which beams win, so each is held to the score that `transformers` gives it."""
    import transformers

    from tensorrt_llm_ext import counters
    from tensorrt_llm_ext.embedded import LLM, SamplingParams

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 99,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "head_dim": 64,
    }
    config = transformers.Qwen3Config(
        **sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3
    )
    model = transformers.Qwen3ForCausalLM(config).half().float()
    widths, prompts = [3, 1, 2], [torch.randint(99, (length,)).tolist() for length in (5, 3, 1)]
    params = [
        SamplingParams(max_tokens=5, ignore_eos=True, use_beam_search=True, n=n, logprobs=0) for n in widths
    ]
    with tempfile.TemporaryDirectory() as path:
        model.save_pretrained(path)
        llm = LLM(path, max_beam_width=3, dtype="float16", device=device, skip_tokenizer_init=True)
    llm._engine._model._kernels._can_run = True
    for prompt, result in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
        for output in result.outputs:
            log_probs = model(torch.tensor([prompt + output.token_ids])).logits[0].log_softmax(dim=1)
            expected = log_probs[range(len(prompt) - 1, len(log_probs) - 1), output.token_ids].sum()
            assert output.cumulative_logprob == pytest.approx(expected.item(), abs=0.03)
    assert counters(llm)["steps.shared_prompt"] == 4


@needs_cuda
def test_the_embedded_host_attends_through_the_kernels():
    compare_embedded("cuda")


@needs_cuda
def test_one_graph_serves_any_plan_without_compiling_or_waiting(monkeypatch):
    case, device = CASES["wide"], torch.device("cuda")
    inputs = Pass(case, torch.bfloat16, device)
    attention = SharedPromptAttention(case.shape(torch.bfloat16), 1024, device)
    before = inputs.pool.clone()
    monkeypatch.delattr(triton, "compile")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        inputs.run(attention)
    for beams in (inputs.beams, inputs.beams[1:3], [], [Beams(3, 70, 999)]):
        inputs.pool.copy_(before)
        inputs.output.fill_(UNWRITTEN)
        torch.cuda.set_sync_debug_mode("error")
        try:
            attention.plan(beams)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        inputs.check(before, beams)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": torch.float32},
        {"cache_dtype": torch.int8},
        {"head_size": 96},
        {"heads": 5},
        {"tokens_per_block": 48},
        {"rotary_size": 66},
    ],
    ids=str,
)
def test_an_unsupported_shape_is_refused(change):
    with pytest.raises(ValueError, match="can't run"):
        SharedPromptAttention(replace(CASES["mixed"].shape(torch.float16), **change), 8, torch.device("cpu"))


def test_what_the_kernels_would_misread_is_refused_before_any_launch():
    case, device = CASES["fp8"], torch.device("cpu")
    inputs = Pass(case, torch.float16, device)
    attention = SharedPromptAttention(case.shape(torch.float16), 4, device)
    for beams in ([Beams(3, 2, 5)], [Beams(0, 2, 5), Beams(1, 2, 5)], [Beams(0, 2, 0)]):
        with pytest.raises(ValueError, match="must lie within"):
            attention.plan(beams)
    (query, key, value), output, cache = inputs.qkv, inputs.output, inputs.cache
    for message, arguments in {
        "expected torch.float16": (query, key, value, output.float(), cache),
        "aligned to 16,": (query, torch.nn.functional.pad(key, (1, 15))[:, 1:-15], value, output, cache),
        "the pools": (query, key, value, output, cache._replace(key_pool=query)),
        "must be int32": (query, key, value, output, cache._replace(lengths=cache.lengths.long())),
        "needs a float32 scale": (query, key, value, output, cache._replace(scale=None)),
        "float32 table": (query, key, value, output, cache),
    }.items():
        with pytest.raises(ValueError, match=message):
            attention(*arguments, 1.0)
    attention.plan([Beams(1, 2, 5)])
    with pytest.raises(ValueError, match="the plan needs 3"):
        inputs.run(attention)


if __name__ == "__main__":
    prepare_interpreter()
    for name in sys.argv[1:] or CASES:
        print(name, flush=True)
        if name == "embedded":
            compare_embedded("cpu")
        else:
            compare(CASES[name], torch.float16, torch.device("cpu"))
