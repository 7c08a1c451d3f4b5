"""The Triton step against the torch step: on CUDA, and for a few cases in Triton's interpreter.

    compute-sanitizer python -m pytest tests/unittest/test_triton_step.py -k equals_the_torch_step

with PYTORCH_NO_CUDA_MEMORY_CACHING=1 checks the same cases for bad accesses.
"""

import logging
import pickle
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from tensorrt_llm_ext import telemetry
from tensorrt_llm_ext.beams import news
from tensorrt_llm_ext.beams.options import EarlyStopping, SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.beams.searcher import BeamSearcher, Entry
from tensorrt_llm_ext.beams.state import BeamState, StepBatch, StringEndings
from tensorrt_llm_ext.beams.torch_step import torch_step
from tests.unittest.interpreter import prepare_interpreter, run_interpreted

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
#: The kernels are compiled differently for these two.
NARROW_ENGINE, MAX_WIDTH = 32, 2048
SCORES = [news.SCORE, news.END_SCORE]


def plain(logits, step):
    return logits


def coarse(logits, step):
    return logits.round()


def mostly_banned(logits, step):
    return logits.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf)


def banned_rows(logits, step):
    logits[1 :: 2 if step < 2 else 1] = -torch.inf
    return logits


def with_value(value):
    def spoil(logits, step):
        logits[-1, -1] = value if step == 1 else 0
        logits[0, 5] = value if step == 2 else 0
        return logits

    return spoil


def low_tokens_first(logits, step):
    """As a language model's: the best candidates crowd into a few tiles."""
    return logits - 3 * torch.arange(1, logits.shape[1] + 1, device=logits.device).log()


@dataclass
class Case:
    width: int
    vocab: int
    #: `SearchOptions` fields, for each request. Without `normalize` the steps must agree to the bit. With it
    #: they round differently, which in a wide search would swap some pair of near-equal candidates.
    requests: list = field(default_factory=lambda: [{}, {"normalize": False}])
    shape: object = plain
    view: object = None
    stop_strings: bool = False
    steps: int = 4


EXACT = {"normalize": False}
ENDINGS = [
    {"end_id": 1, "stop_token_ids": (0, 2), "early_stopping": mode, "length_penalty": penalty}
    for mode in EarlyStopping
    for penalty in (0.0, 1.0, -0.7)
]
CASES = {
    "one_tile": Case(3, 50),
    "fewer_tokens_than_beams": Case(8, 3, [{"end_id": 1}, EXACT]),
    "one_token": Case(2, 1),
    "whole_chunks": Case(4, 8192),
    "odd_vocabulary": Case(5, 50257),
    "large_vocabulary": Case(
        2, 262208, shape=lambda logits, step: logits + (torch.arange(262208) >= 262144) * 6
    ),
    "three_groups_of_chunks": Case(3, 530001),
    "ties": Case(6, 9000, shape=coarse),
    "all_equal": Case(7, 4200, shape=lambda logits, step: logits * 0),
    "mostly_banned": Case(8, 5000, shape=mostly_banned),
    "banned_rows": Case(4, 5000, shape=banned_rows),
    "nan": Case(3, 4500, [{}, EXACT, {}], shape=with_value(torch.nan)),
    "infinity": Case(3, 4500, [{}, EXACT, {}], shape=with_value(torch.inf)),
    "temperature": Case(4, 700, [{"temperature": 0.3}, {"temperature": 1.7, **EXACT}]),
    "diversity": Case(5, 6000, [{"diversity_rate": 0.8}, {"diversity_rate": -0.3, "end_id": 3, **EXACT}]),
    "width_schedule": Case(6, 300, [{"width_schedule": (2, 6, 3)}, {"width_schedule": (6, 1), "end_id": 0}]),
    "endings": Case(4, 12, ENDINGS, steps=8),
    "endings_with_ties": Case(3, 12, [each | EXACT for each in ENDINGS], shape=coarse, steps=8),
    "mixed_widths": Case(
        8, 12, [each | {"width": 8 - 2 * i} for i, each in enumerate(ENDINGS[:7:2])], steps=5
    ),
    "stop_strings": Case(4, 130, [{}, {"end_id": 4}, EXACT], stop_strings=True),
    "many_stop_tokens": Case(
        4, 900, [{"stop_token_ids": tuple(range(1, 300)), **EXACT}, {}], low_tokens_first
    ),
    "padded_rows": Case(3, 8200, view=lambda logits: torch.nn.functional.pad(logits, (1, 6))[:, 1:-6]),
    "transposed": Case(3, 4300, view=lambda logits: logits.T.contiguous().T),
    "width_32": Case(32, 151808, [EXACT, {"end_id": 0, **EXACT}], low_tokens_first),
    "width_100": Case(100, 32000, [EXACT, {"end_id": 0, **EXACT}], low_tokens_first),
    "width_128": Case(128, 151808, [EXACT]),
    "width_300": Case(300, 1000, [{"end_id": 7, "diversity_rate": 0.01, **EXACT}], coarse),
    "wide_endings": Case(129, 12, [ENDINGS[1] | EXACT, ENDINGS[3] | EXACT | {"width": 33}], coarse),
    "width_20": Case(20, 500, [{"end_id": 0, **EXACT}], low_tokens_first, steps=3),
    "wide_nan": Case(129, 70, [EXACT, EXACT], with_value(torch.nan), steps=3),
    "wide_all_equal": Case(150, 9000, [EXACT], lambda logits, step: logits * 0),
    "wide_mostly_banned": Case(200, 5000, [EXACT, {"width_schedule": (50, 200, 7), **EXACT}], mostly_banned),
    "wide_stop_strings": Case(140, 130, [each | EXACT for each in ENDINGS], stop_strings=True, steps=8),
    "wide_large_vocabulary": Case(129, 530001, [EXACT], steps=3),
    "width_512": Case(512, 8192, [EXACT, {"end_id": 0, **EXACT}, {"width": 130, **EXACT}], low_tokens_first),
    "width_1024": Case(1024, 20000, [{"stop_token_ids": (1, 2, 3), **EXACT}], coarse),
    "width_2048": Case(2048, 8300, [{"end_id": 0, **EXACT}], low_tokens_first),
    "long": Case(5, 40, steps=70),
}


def compare_steps(case, dtype, max_width, device):
    """Runs both steps side by side. Request `i` starts at step `i % 2`, so first steps meet later ones."""
    from tensorrt_llm_ext.kernels.beam_step import TritonStep

    triton_step, generator = TritonStep(max_width, dtype, device), torch.Generator().manual_seed(0)
    width, count = case.width, len(case.requests)
    options = [SearchOptions(**{"width": width, "returned": 1, **fields}) for fields in case.requests]
    ours, reference = (BeamState(count + 1, max_width, case.steps + count, device) for _ in range(2))
    for state in (ours, reference):
        state.reset([(count - i, options[i], 1 + i, case.steps - 1) for i in range(count)])
    for step in range(case.steps):
        taken = {i: step - i % 2 for i in range(count) if step >= i % 2}
        rows = np.cumsum([0] + [options[i].width if steps else 1 for i, steps in taken.items()]).tolist()
        logits = case.shape(torch.randn(rows.pop(), case.vocab, generator=generator) * 3, step)
        logits = logits.to(device, dtype)
        logits = case.view(logits) if case.view else logits
        layout = [[count - i for i in taken], rows, [options[i].live_width(n) for i, n in taken.items()]]
        batch = StepBatch(
            width,
            torch.tensor(layout, dtype=torch.int32, device=device),
            most_steps=step,
            most_candidates=max(options[i].width * options[i].candidates_per_beam for i in taken),
        )
        if case.stop_strings:
            masks = torch.rand(3, case.vocab, generator=generator) < 0.3
            mask_of_beam = torch.randint(-1, 3, (len(taken), width), generator=generator, dtype=torch.int32)
            batch.endings = StringEndings(masks.to(device), mask_of_beam.to(device))

        assert triton_step.takes(logits, batch)
        found = triton_step(ours, logits, batch)
        expected = torch_step(reference, logits, batch).cpu().numpy()
        for index, i in enumerate(taken):
            tolerance = 2e-5 if options[i].normalize else 0
            scores = (blocks[index, SCORES].view(np.float32) for blocks in (found, expected))
            np.testing.assert_allclose(*scores, rtol=tolerance / 20, atol=tolerance, err_msg=f"step {step}")
        np.testing.assert_array_equal(np.delete(found, SCORES, 1), np.delete(expected, SCORES, 1))
        for name in ("tokens", "scores", "pool", "table", "integers"):
            torch.testing.assert_close(getattr(ours, name), getattr(reference, name), rtol=1e-6, atol=2e-5)
        # Rounding must not add up to a different choice later.
        ours.scores.copy_(reference.scores)
        ours.pool.copy_(reference.pool)


@needs_cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "max_width"),
    [(name, limit) for limit in (NARROW_ENGINE, MAX_WIDTH) for name in CASES if CASES[name].width <= limit],
)
def test_equals_the_torch_step(name, max_width, dtype):
    compare_steps(CASES[name], dtype, max_width, torch.device("cuda"))


def test_equals_the_torch_step_in_the_interpreter():
    run_interpreted(__file__, "ties", "nan", "stop_strings", "width_schedule", "mixed_widths", "width_20")


def start(width, slot, row=0, **fields):
    return Entry(Search(SearchOptions(width, width, **fields), 2, 50), slot, row)


def advance(searcher, logits, entries):
    step = searcher.step(logits, entries)
    if logits.is_cuda:
        torch.cuda.synchronize()
    step.deliver([entry.search for entry in entries])
    return step


def random_logits(rows, vocab, device, seed=0):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed)).to(device)


@needs_cuda
@pytest.mark.parametrize("width", [128, 512])
def test_a_wide_normalized_step_differs_only_by_rounding(width):
    searcher, entry = BeamSearcher(1, MAX_WIDTH, 8, torch.device("cuda")), start(width, 0)
    logits = random_logits(width, 151808, "cuda") * 3
    advance(searcher, logits, [entry])
    exact = logits.double().log_softmax(dim=1) + searcher.state.scores[0, :width, None]
    block = torch.from_numpy(advance(searcher, logits, [entry]).groups[0][0]).cuda()
    chosen = exact[block[news.SOURCE], block[news.TOKEN]]
    for scores in (block[news.SCORE].view(torch.float32).double(), exact.flatten().topk(width).values):
        torch.testing.assert_close(scores, chosen, rtol=0, atol=1e-5)


@needs_cuda
def test_serving_neither_compiles_nor_waits_nor_overwrites_unread_news(monkeypatch):
    import triton

    from tensorrt_llm_ext.beams import searcher as searcher_module

    on_gpu, on_cpu = (BeamSearcher(12, MAX_WIDTH, 8, torch.device(name)) for name in ("cuda", "cpu"))
    on_gpu.warm_up(torch.float32)
    shapes = [(1, 2, 1000), (3, 16, 999), (1, 2, 4096), (2, 5, 7), (3, 3, 20000), (2, 129, 99)]
    slots = iter(range(12))
    work = [
        (random_logits(size, vocab, "cuda", width), [start(width, next(slots), row) for row in range(size)])
        for size, width, vocab in shapes
    ]
    expected = [on_cpu.step(logits.cpu(), entries).tokens() for logits, entries in work]
    monkeypatch.delattr(triton, "compile")
    monkeypatch.delattr(searcher_module, "torch_step")
    torch.cuda.set_sync_debug_mode("error")
    try:
        unread = [on_gpu.step(logits, entries) for logits, entries in work]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert [pickle.loads(pickle.dumps(step)).tokens() for step in unread] == expected


@needs_cuda
def test_the_embedded_host_equals_transformers_through_the_kernels(monkeypatch):
    from tensorrt_llm_ext.beams import searcher as searcher_module
    from tensorrt_llm_ext.embedded import LLM
    from tests.harness import models, oracle
    from tests.harness.requests import Request, generate

    monkeypatch.delattr(searcher_module, "torch_step")
    requests = [
        Request(models.prompt(width), width, max_tokens=40, length_penalty=1.0, early_stopping=width % 3)
        for width in range(2, 9)
    ]
    llm = LLM(models.path("llama"), max_beam_width=8, dtype="float32", device="cuda")
    oracle.assert_matches("llama", requests, generate(llm, requests))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_torch_step_takes_over_with_one_warning(device, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tensorrt_llm_ext.kernels.beam_step", None)
    telemetry.warn_once.cache_clear()
    searcher, entry = BeamSearcher(1, 2, 8, torch.device(device)), start(2, 0)
    logits = torch.tensor([[0.0, 3, 1, 2]] * 2, device=device)
    with caplog.at_level(logging.WARNING):
        with monkeypatch.context() as as_if_on_cuda:
            as_if_on_cuda.setattr(searcher.state, "device", torch.device("cuda"))
            searcher.warm_up(torch.float32)
        assert advance(searcher, logits, [entry]).tokens() == [[1, 3]]
        advance(searcher, logits, [entry])
    assert ["slower torch step" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_mixed_widths_in_one_step_equal_a_step_each(device):
    widths = [3, 40, 8, 2, 9, 33, 5]
    together, apart, follower = (BeamSearcher(len(widths), 40, 16, torch.device(device)) for _ in range(3))
    rows = np.cumsum([0, *widths]).tolist()
    ours, theirs = (
        [start(width, slot, rows[slot], end_id=1, logprobs=2) for slot, width in enumerate(widths)]
        for _ in range(2)
    )
    for seed in range(12):
        logits = random_logits(rows[-1], 30, device, seed)
        logits[:, 1] += 2
        entries = [entry for entry in ours if not entry.search.done]
        if not entries:
            break
        step = together.step(logits, entries)
        alone = [advance(apart, logits, [theirs[entry.slot]]) for entry in entries]
        follower.follow(entries, step.sources())
        step.deliver([entry.search for entry in entries])
        assert step.tokens() == [each.tokens()[0] for each in alone]
        for slot, width in enumerate(widths):
            assert ours[slot].search.done == theirs[slot].search.done
            for searcher in (together, follower):
                assert torch.equal(searcher.state.table[slot, :width], apart.state.table[slot, :width])
    assert all(entry.search.done for entry in ours)
    assert [entry.search.outputs() for entry in ours] == [entry.search.outputs() for entry in theirs]


def test_widths_up_to_8_share_their_launches_and_are_not_padded_to_a_wide_request():
    entries = [start(width, slot) for slot, width in enumerate([512, *range(2, 9)])]
    step = BeamSearcher(8, 512, 4, torch.device("cpu")).step(random_logits(1, 600, "cpu"), entries)
    assert [blocks.shape for blocks in step.groups] == [(1, news.FIELDS, 512), (7, news.FIELDS, 8)]


def test_a_slots_next_request_does_not_inherit_its_plan():
    searcher, logits = BeamSearcher(2, 4, 16, torch.device("cpu")), random_logits(8, 30, "cpu")
    first, second = start(4, 0), start(4, 0, width_schedule=(4, 4, 2))
    for _ in range(3):
        advance(searcher, logits, [first])
    alive = []
    for _ in range(4):
        advance(searcher, logits, [second])
        alive.append(sum(second.search.trellis.newest()[2]))
    assert alive == [4, 4, 2, 2]


@pytest.mark.parametrize(("width", "slot", "row"), [(5, 0, 0), (2, 2, 0), (2, -1, 0), (2, 0, 8)])
def test_an_entry_outside_the_buffers_is_refused_before_any_launch(width, slot, row):
    with pytest.raises(ValueError, match=r"doesn't fit|rows of logits"):
        BeamSearcher(2, 4, 16, torch.device("cpu")).step(torch.zeros(8, 30), [start(width, slot, row)])


if __name__ == "__main__":
    from tensorrt_llm_ext.kernels import beam_step

    beam_step.NARROW = 16  # the interpreter is too slow for steps that are really wide
    prepare_interpreter()
    for name in sys.argv[1:] or CASES:
        print(name, flush=True)
        compare_steps(CASES[name], torch.float32, max(NARROW_ENGINE, CASES[name].width), torch.device("cpu"))
