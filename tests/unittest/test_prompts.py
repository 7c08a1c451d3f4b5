import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrt_llm_ext.prompts import mixed_prompt
from tensorrt_llm_ext.prompts.forms import is_embedding_prompt
from tensorrt_llm_ext.prompts.identity import span_hash
from tensorrt_llm_ext.prompts.resolve import ModelInput, resolve_prompt
from tensorrt_llm_ext.prompts.rows import embed_with_rows

VOCAB, HIDDEN = 200, 6
P = VOCAB  # the placeholder
BOS, EOS = 1, 2
MODEL = ModelInput(VOCAB, HIDDEN, torch.float32, max_length=64)


class Letters:
    def encode(self, text, add_special_tokens):
        ids = list(text.encode())
        return [BOS, *ids, EOS] if add_special_tokens else ids


def rows(count, seed=0):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(seed))


def resolve(prompt, model=MODEL, **options):
    return resolve_prompt(prompt, model, Letters(), **options)


def hashes(prompt):
    return [span_hash(span) for span in resolve(prompt).rows.spans()]


def test_finite_rows_are_taken_though_their_sum_overflows():
    rows = torch.full((4, 8), 6e4, dtype=torch.float16)
    resolved = resolve_prompt(mixed_prompt(rows), ModelInput(10, 8, torch.float16))
    assert torch.equal(resolved.rows.values, rows)


def test_parts_come_in_any_order_and_form():
    first, second = rows(2), rows(1, seed=1)
    token_ids, resolved = resolve(
        mixed_prompt(first, "a", (5,), torch.tensor([6]), second.numpy(), rows(0), [], np.array([7, 8]))
    )
    assert token_ids == [P, P, 97, 5, 6, P, 7, 8]
    assert all(type(token_id) is int for token_id in token_ids)
    assert resolved.positions.tolist() == [0, 1, 5]
    assert torch.equal(resolved.values, torch.cat([first, second]))


@pytest.mark.parametrize(
    ("parts", "add", "expected"),
    [
        (("a",), True, [BOS, 97, EOS]),
        (("a", rows(1), "b"), True, [BOS, 97, P, 98, EOS]),
        (("a", rows(1), "b"), False, [97, P, 98]),
        (("", rows(1)), True, [BOS, P]),
        (([9], "a", rows(1)), True, [9, 97, P]),
    ],
)
def test_special_tokens_frame_the_prompt_and_not_each_part(parts, add, expected):
    assert resolve(mixed_prompt(*parts), add_special_tokens=add).token_ids == expected


def test_a_prompt_without_rows_is_a_token_prompt():
    assert resolve(mixed_prompt([3], rows(0))) == ([3], None)


@pytest.mark.parametrize(
    "convert",
    [
        *(
            lambda values, dtype=dtype: values.to(dtype)
            for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn)
        ),
        *(
            lambda values, dtype=dtype: values.numpy().astype(dtype)
            for dtype in (np.float16, np.float64, np.longdouble, ">f4")
        ),
        lambda values: values.clone().requires_grad_(),
        lambda values: values.T.contiguous().T,
        lambda values: values.flip(0).numpy()[::-1],
        lambda values: np.frombuffer(values.numpy().tobytes(), np.float32).reshape(2, HIDDEN),
    ],
)
@pytest.mark.filterwarnings("error")
def test_any_float_dtype_and_layout_gives_the_same_rows(convert):
    exact = torch.arange(2.0 * HIDDEN).view(2, HIDDEN) / 2
    values = resolve(mixed_prompt(convert(exact))).rows.values
    assert torch.equal(values, exact) and values.dtype == MODEL.dtype and not values.requires_grad
    assert hashes(mixed_prompt(convert(exact))) == hashes(mixed_prompt(exact))


@pytest.mark.parametrize("convert", [lambda values: values, torch.Tensor.numpy])
def test_the_rows_are_a_copy_and_pickle_without_the_rest_of_their_storage(convert):
    table = rows(5000)
    resolved = resolve(mixed_prompt(convert(table[:2]))).rows
    table.fill_(float("nan"))
    assert torch.equal(resolved.values, rows(5000)[:2])
    assert len(pickle.dumps(resolved)) < 2000
    assert copy.deepcopy(resolved).values is resolved.values


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [P, P]),
        ({"prompt_token_ids": None, "prompt_embeds_mask": None}, [P, P]),
        ({"prompt_token_ids": [0, 0]}, [P, P]),
        ({"prompt_embeds_mask": [True, True]}, [P, P]),
        ({"prompt_token_ids": [-100, 4, 10**30], "prompt_embeds_mask": [True, False, True]}, [P, 4, P]),
        ({"prompt_token_ids": torch.tensor([3, 3, 3]), "prompt_embeds_mask": torch.arange(3) > 0}, [3, P, P]),
    ],
)
def test_upstreams_keys(keys, expected):
    prompt = {"prompt_embeds": rows(2), **keys}
    assert is_embedding_prompt(prompt)
    token_ids, resolved = resolve(prompt)
    assert token_ids == expected
    assert torch.equal(resolved.values, rows(2))


@pytest.mark.parametrize(
    "prompt", ["text", [1], {"prompt": "a", "prompt_embeds": None}, {"prompt": "a", "multi_modal_data": {}}]
)
def test_other_prompts_are_not_ours(prompt):
    assert not is_embedding_prompt(prompt)


def with_value(value):
    values = rows(3)
    values[1, 4] = value
    return values


def masked(token_ids, mask):
    return {"prompt_embeds": rows(2), "prompt_token_ids": token_ids, "prompt_embeds_mask": mask}


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (mixed_prompt("a", torch.ones(2, 5)), "Part 1 .* hidden size 5, but the model's hidden size is 6"),
        (mixed_prompt(torch.ones(HIDDEN)), "rank 1"),
        (mixed_prompt(np.ones((1, 2, HIDDEN))), r"rank 3 \(shape \[1, 2, 6\]\)"),
        (mixed_prompt(with_value(float("nan"))), "NaN in row 1"),
        (mixed_prompt(rows(2), with_value(-float("inf"))), "Part 1 .* infinity in row 1"),
        (mixed_prompt(np.full((1, HIDDEN), 1e300)), "1e.300 in row 0, which is infinity in .*float32"),
        (mixed_prompt(torch.ones(2, HIDDEN, dtype=torch.int64)), "dtype torch.int64"),
        (mixed_prompt(np.ones((2, HIDDEN), np.complex64)), "dtype complex64"),
        (mixed_prompt(rows(2).to_sparse()), "dense"),
        (mixed_prompt(rows(2).to("meta")), "holds data"),
        (mixed_prompt(), "empty"),
        (mixed_prompt([], rows(0)), "empty"),
        (mixed_prompt([1], rows(64)), "65 positions .* limit of 64"),
        (mixed_prompt([VOCAB], rows(1)), "token id 200, out of range"),
        (mixed_prompt(rows(1), [-1]), "token id -1, out of range"),
        (mixed_prompt([[0.5] * HIDDEN]), "integer token ids"),
        (mixed_prompt(None), "not NoneType"),
        ({"prompt_embeds": [[0.5] * HIDDEN]}, "tensor or a NumPy array, not list"),
        ({"prompt_embeds": torch.ones(2, HIDDEN, dtype=torch.int32)}, "dtype torch.int32"),
        ({"prompt_embeds": rows(0)}, "empty"),
        ({"prompt_embeds": rows(2), "prompt": "a"}, "cannot be combined with prompt:"),
        ({"prompt_embeds": rows(2), "multi_modal_data": {}}, "cannot be combined with multi_modal_data"),
        ({"prompt_token_ids": [1], "prompt_embeds_mask": [True]}, "needs prompt_embeds"),
        (masked([1, 2, 3], None), "2 rows for 3 prompt_token_ids"),
        (masked(None, [True, False, True]), "no prompt_token_ids"),
        (masked([1, 2, 3], [True, True]), "length 2, but prompt_token_ids has 3"),
        (masked([1, 2, 3], [True, False, False]), "True at 1 positions, but prompt_embeds has 2 rows"),
        (masked([1, 2, 3], [0, 2]), "one boolean for each position"),
        (masked([1, 2], torch.ones(1, 2, dtype=torch.bool)), "must be flat"),
        (masked([VOCAB, 2, 3], [False, True, True]), "token id 200, out of range"),
    ],
)
def test_bad_input_is_refused_by_its_cause(prompt, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        resolve(prompt)


def test_text_needs_a_tokenizer_and_ids_do_not():
    assert resolve_prompt(mixed_prompt([4], rows(1)), MODEL).token_ids == [4, P]
    with pytest.raises(ValueError, match="no tokenizer"):
        resolve_prompt(mixed_prompt("a", rows(1)), MODEL)


def test_a_spans_hash_covers_its_bytes_place_and_dtype_and_nothing_else():
    values = rows(4)
    nudged = values.clone()
    nudged[-1, -1] = torch.nextafter(nudged[-1, -1], torch.tensor(9.0))
    [reference] = hashes(mixed_prompt([1], values))
    assert len(reference) == 8 and all(-(2**31) <= word < 2**31 for word in reference)
    assert hashes(mixed_prompt([7], values[:1], values[1:], [8])) == [reference]
    for other in (mixed_prompt([1], nudged), mixed_prompt([1, 1], values), mixed_prompt([1], values.flip(0))):
        assert hashes(other) != [reference]
    zeros = mixed_prompt(torch.zeros(1, HIDDEN))
    half, brain = (resolve(zeros, ModelInput(VOCAB, HIDDEN, dtype)) for dtype in (torch.half, torch.bfloat16))
    assert span_hash(half.rows.spans()[0]) != span_hash(brain.rows.spans()[0])


@settings(max_examples=60, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=20).filter(any), st.integers(1, 8), st.integers(0, 3))
@torch.no_grad()
def test_chunks_of_any_size_rebuild_the_prompt(mask, chunk_size, offset):
    table = torch.nn.Embedding(VOCAB, HIDDEN)  # raises on a placeholder
    ids = torch.arange(len(mask))
    expected = table(ids)
    expected[torch.tensor(mask)] = values = rows(sum(mask))
    token_ids, resolved = resolve(
        {"prompt_embeds": values, "prompt_token_ids": ids, "prompt_embeds_mask": mask}
    )

    pieces = []
    for begin in range(0, len(mask), chunk_size):
        batch = torch.tensor([9] * offset + token_ids[begin : begin + chunk_size] + [9])
        output = embed_with_rows(table, batch, [resolved.chunk(begin, begin + chunk_size, offset)])
        assert (output[:offset] == table.weight[9]).all() and (output[-1] == table.weight[9]).all()
        pieces.append(output[offset:-1])
    assert torch.equal(torch.cat(pieces), expected)

    covered = [span.start + row for span in resolved.spans() for row in range(len(span.values))]
    assert covered == np.flatnonzero(mask).tolist()


@torch.no_grad()
def test_placing_rows_reads_nothing_back_from_the_device():
    """The meta device holds no values, so an operation that would wait for one raises."""
    token_ids, resolved = resolve(mixed_prompt([1], rows(2)))
    table = torch.nn.Embedding(VOCAB, HIDDEN, device="meta")
    output = embed_with_rows(table, torch.tensor(token_ids, device="meta"), [resolved.chunk(0, 3)])
    assert output.is_meta and output.shape == (3, HIDDEN)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_rows_reach_a_gpu_without_a_sync_and_do_not_stay():
    table = torch.nn.Embedding(VOCAB, HIDDEN).cuda()
    token_ids, resolved = resolve(mixed_prompt([1], rows(2).cuda(), rows(1, seed=1)))
    on_device = torch.tensor(token_ids).cuda()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = embed_with_rows(table, on_device, [resolved.chunk(0, 4)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    output = output.cpu()
    assert torch.equal(output[1:], torch.cat([rows(2), rows(1, seed=1)]))
    assert torch.cuda.memory_allocated() == before
