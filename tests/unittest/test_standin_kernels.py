"""The stand-in's kernels raise where the real ones would go out of bounds."""

import pytest
import torch

from tests.standin import device, graphs, launch
from tests.standin.errors import IllegalAccess
from tests.standin.kernels import attention, collectives, faults
from tests.standin.kernels.collectives import Strategy

from .test_standin_bindings import BLOCK, admit, make_cache, make_request, places

PROMPT = 2
cpu_only = pytest.mark.skipif(device.REAL, reason="a GPU captures real graphs")


class Step:
    """The second generation step of some requests. Queries are zero, so a row gets the mean of its values."""

    def __init__(self, requests=2, width=2, heads=1):
        self.cache, rows = make_cache(blocks=requests * width), requests * width
        offsets = torch.full((1, rows, 2, 16), device.POISON, dtype=torch.int32)
        for index in range(requests):
            admit(self.cache, make_request(index, [index] * PROMPT, width))
        self.cache.copy_batch_block_offsets(offsets, list(range(requests)), width, 0)
        blocks = self.cache.get_primary_pool_data(0).view(rows, 2, BLOCK, 2)
        blocks[:, :, : PROMPT + 1] = 0
        for row in range(rows):  # each row's first generated token
            blocks[offsets[0, row, 0, 0] // 2, 1, PROMPT] = 4.0 * row
        lengths = torch.full((rows,), PROMPT + 2, dtype=torch.int32)
        self.table = torch.zeros(requests, width, 8, dtype=torch.int32, device=device.DEVICE)
        self.call = attention._Call(*[None] * len(attention._Call._fields))._replace(
            qkv=torch.zeros(rows, (heads + 2) * 2, device=device.DEVICE),
            output=torch.zeros(rows, heads * 2, device=device.DEVICE),
            workspace=torch.zeros(0, dtype=torch.int8),
            lengths=lengths.to(device.DEVICE),
            host_lengths=lengths.clone(),
            prompt_lengths=(lengths - 2).to(device.DEVICE),
            host_prompt_lengths=lengths - 2,
            host_request_types=torch.ones_like(lengths),
            block_offsets=offsets.to(device.DEVICE),
            pool_pointers=self.cache.get_block_pool_pointers(),
            pool_mapping=self.cache.get_layer_to_pool_mapping(),
            indirection=self.table,
            **dict.fromkeys(("is_fused_qkv", "update_kv_cache", "kv_heads", "mask_type", "q_scaling"), 1),
            layer=0,
            quant_mode=0,
            heads=heads,
            head_size=2,
            block_size=BLOCK,
            max_num_requests=requests,
            window=64,
            beam_width=width,
        )

    def ancestors(self, **changes):
        """The row whose first generated token each row has read."""
        attention.attention(*self.call._replace(**changes))
        found = self.call.output[:, 0].round().tolist()
        faults.raise_pending()
        return found


def test_each_beam_reads_the_row_that_the_table_names():
    step = Step()
    step.table[:, :, PROMPT] = torch.tensor([[1, 0], [1, 1]])
    step.table[:, :, :PROMPT] = device.POISON  # the kernel skips the prompt's entries
    assert step.ancestors() == [1, 0, 3, 3]


def test_a_block_is_written_head_by_head_and_the_rest_stays_nan():
    step, cache = Step(requests=1, width=1), make_cache(heads=(2,))
    admit(cache, make_request(0, [1] * 3))
    offsets, three = torch.zeros(1, 1, 2, 16, dtype=torch.int32), torch.tensor([3], dtype=torch.int32)
    cache.copy_batch_block_offsets(offsets, [0], 1, 0)
    qkv = torch.randn(3, 3, 2, 2, device=device.DEVICE)  # [token, query or key or value, head, size]
    context = {"host_request_types": three * 0, "host_lengths": three, "host_prompt_lengths": three}
    memory = {"block_offsets": offsets.to(device.DEVICE), "pool_pointers": cache.get_block_pool_pointers()}
    output = qkv.new_zeros(3, 4)
    step.ancestors(qkv=qkv.flatten(1), output=output, heads=2, kv_heads=2, **context, **memory)
    block = cache.get_primary_pool_data(0)[places(cache, 0)[0][0]].view(2, 2, BLOCK, 2)
    assert torch.equal(block[:, :, :3], qkv[:, 1:].permute(1, 2, 0, 3))
    assert block[:, :, 3:].isnan().all() and output.isfinite().all()


def test_a_narrow_view_of_a_wider_table_is_misread_without_an_error():
    step, wide = Step(), torch.zeros(2, 4, 8, dtype=torch.int32, device=device.DEVICE)
    wide[:, :2, PROMPT] = 1
    assert step.ancestors(indirection=wide[:, :2].contiguous()) == [1, 1, 3, 3]
    assert step.ancestors(indirection=wide[:, :2]) == [1, 1, 2, 2]


@pytest.mark.parametrize("entry", [-1, 2, device.POISON])
def test_a_table_entry_that_is_no_beam_raises(entry):
    step = Step()
    step.table[0, 1, PROMPT] = entry
    with pytest.raises(IllegalAccess, match="names a beam"):
        step.ancestors()


def test_a_table_that_is_too_small_raises():
    step = Step()
    with pytest.raises(IllegalAccess, match="beyond cache_indirection"):
        step.ancestors(indirection=step.table[:1].clone())


def test_a_position_without_a_block_raises():
    step = Step(width=1)
    with pytest.raises(IllegalAccess, match="outside the KV cache"):
        step.ancestors(lengths=step.call.lengths + 1, host_lengths=step.call.host_lengths + 1)


def test_rows_must_divide_by_the_width():
    with pytest.raises(RuntimeError, match="do not divide"):
        Step().ancestors(beam_width=3)


def test_mmha_refuses_an_fp8_cache_without_an_output_scale():
    with pytest.raises(RuntimeError, match="output scale should be provided"):
        Step(width=2).ancestors(quant_mode=attention._FP8_CACHE, paged_context=True)


@pytest.mark.parametrize(("width", "read"), [(1, [0, 1, 2, 3]), (2, [0, 0, 1, 1])])
def test_mrope_deltas_are_read_by_row_at_width_one_and_by_request_in_mmha(width, read):
    step = Step(requests=4 // width, width=width)
    step.call.qkv[:, 2] = 1  # a key of (1, 0) is stored as its cosine and sine
    table = torch.arange(16.0, device=device.DEVICE).repeat_interleave(2)
    deltas = torch.arange(4, dtype=torch.int32, device=device.DEVICE)
    step.ancestors(position_type=9, rotary_dim=2, rotary_cos_sin=table, mrope_deltas=deltas)
    keys = step.cache.get_primary_pool_data(0)[step.call.block_offsets[0, :, 0, 0] // 2, 0].view(4, BLOCK, 2)
    assert (keys[:, PROMPT + 1, 0] - PROMPT - 1).tolist() == read


def test_semaphores_are_sized_by_requests_and_taken_by_rows(monkeypatch):
    step = Step(requests=2, width=4, heads=32)
    step.ancestors()  # short rows are not split, and take none
    monkeypatch.setenv("TRTLLM_ENABLE_MMHA_MULTI_BLOCK_DEBUG", "1")
    monkeypatch.setenv("TRTLLM_MMHA_BLOCKS_PER_SEQUENCE", "2")
    with pytest.raises(IllegalAccess, match="semaphores"):
        step.ancestors()
    step.ancestors(max_num_requests=8)


@cpu_only
def test_a_graph_runs_nothing_in_capture_and_no_python_in_replay():
    graph, source, total, factor = graphs.RecordedGraph(), torch.ones(2), torch.zeros(2), 2
    with graphs.record(graph):
        total.add_(source[:] * factor)
    assert total.tolist() == [0, 0]
    source.fill_(5)
    source, factor = torch.zeros(2), 100
    graph.replay()
    assert total.tolist() == [10, 10]


@cpu_only
@pytest.mark.parametrize("cause", ["tokens", "table"])
def test_a_graph_is_stale_once_the_workspace_has_grown(cause):
    """At a width above 1 it is sized by the table's length, however few the rows."""
    small, graph = Step(requests=1, width=1), graphs.RecordedGraph()
    small.call = small.call._replace(max_num_requests=8192)
    small.ancestors()
    with graphs.record(graph):
        attention.attention(*small.call)
    shared = {"workspace": small.call.workspace, "max_num_requests": 8192}
    Step(requests=2).ancestors(**shared)
    graph.replay()
    if cause == "tokens":
        Step(requests=20).ancestors(**shared)
    else:
        Step(requests=1).ancestors(**shared, indirection=torch.zeros(1, 2, 1 << 24, dtype=torch.int32))
    with pytest.raises(IllegalAccess, match="workspace"):
        graph.replay()


@cpu_only
def test_the_first_call_at_a_width_cannot_be_captured():
    step = Step(requests=1, width=7)
    with pytest.raises(RuntimeError, match="first call"), graphs.record(graphs.RecordedGraph()):
        attention.attention(*step.call)


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "strategy", "message"),
    [
        ((3, 68), torch.float16, 2, Strategy.ONESHOT, "kElemsPerAccess"),
        ((3, 64), torch.float16, 3, Strategy.ONESHOT, "3 ranks"),
        ((3, 64), torch.int32, 2, Strategy.ONESHOT, "int32"),
        ((3, 8 * 1025), torch.float16, 2, Strategy.ONESHOT, "1024"),
        ((4, 8), torch.float16, 4, Strategy.TWOSHOT, "nranks"),
        ((2, 8192, 4096), torch.float16, 2, Strategy.ONESHOT, "overruns"),
    ],
)
def test_the_custom_all_reduce_is_chosen_and_then_fails(monkeypatch, shape, dtype, size, strategy, message):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    x, group = torch.empty(shape, dtype=dtype, device="meta"), list(range(size))
    with pytest.raises(RuntimeError, match=message):
        collectives.allreduce(x, None, None, None, None, torch.zeros(1), group, strategy, 0, 0.0, True)


@pytest.mark.skipif(launch.source_root() is None, reason="needs upstream's source")
@pytest.mark.parametrize(
    ("shape", "asked", "chosen"),
    [
        ((16384, 4096), Strategy.ONESHOT, Strategy.NCCL),
        ((1, 4096), Strategy.TWOSHOT, Strategy.ONESHOT),
        ((129, 4096), Strategy.MIN_LATENCY, Strategy.TWOSHOT),
        ((8, 4096), Strategy.AUTO, Strategy.ONESHOT),
        ((8192, 4096), Strategy.AUTO, Strategy.NCCL),
        ((8, 64), Strategy.AUTO, Strategy.NCCL),
    ],
)
def test_the_native_choice_of_all_reduce(shape, asked, chosen):
    x = torch.empty(shape, dtype=torch.float16, device="meta")
    assert collectives.select_strategy(x, 2, asked) is chosen
