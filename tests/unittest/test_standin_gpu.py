"""On a GPU, the stand-in's quick 16-bit kernels equal its plain ones, and raise where those do."""

from unittest import mock

import pytest
import torch
import transformers

from tests.harness import hosts, models
from tests.harness.requests import Request
from tests.standin import device, graphs
from tests.standin.bindings.kv_cache import KVCacheManager
from tests.standin.bindings.runtime import DataType
from tests.standin.errors import IllegalAccess
from tests.standin.kernels import attention, faults, flashinfer, gpu, pointwise

from .test_standin_engine import PADDED_GRAPHS, plain_engine

pytestmark = pytest.mark.skipif(not device.REAL, reason="needs a GPU")

DTYPE, BLOCK, LONGEST = DataType.BF16, 32, 640
SHAPES = [(16, 8, 128), (8, 2, 128), (16, 4, 64)]  # heads, heads of keys, size


def random(*shape):
    return torch.randn(shape, device=device.DEVICE).to(
        {"BF16": torch.bfloat16, "HALF": torch.half}[DTYPE.name]
    )


def on_device(values):
    return torch.tensor(values, dtype=torch.int32, device=device.DEVICE)


def assert_same_as_plain(run):
    """`run()` returns tensors."""
    torch.manual_seed(0)
    quick = run()
    with mock.patch.object(gpu, "takes", lambda tensor: False):
        torch.manual_seed(0)
        plain = run()
    for ours, right in zip(quick, plain, strict=True):
        assert torch.equal(ours.isnan(), right.isnan())
        ours, right = ours.float().nan_to_num(), right.float().nan_to_num()
        assert (ours - right).norm() < 1e-2 * right.norm()


class Layer:
    """The second of two layers, with a cache for some requests of one width."""

    def __init__(self, shape, prompts, width=1, window=LONGEST, position_type=2):
        heads, kv_heads, size = shape
        self.prompts, self.width = prompts, width
        self.cache = KVCacheManager(
            num_kv_heads_per_layer=[kv_heads] * 2,
            size_per_head=size,
            tokens_per_block=BLOCK,
            blocks_per_window={LONGEST: (64, 0)},
            max_attention_window_vec=[LONGEST],
            temp_attention_window_inputs=None,
            dtype=DTYPE,
            sink_token_length=0,
            max_sequence_length=LONGEST,
        )
        self.cache.allocate_pools(False)
        for index, length in enumerate(prompts):
            self.cache.add_sequence(index, length, width, None)
        angles = torch.rand(LONGEST, size // 2, device=device.DEVICE) * 6
        self.fixed = attention._Call(*[None] * len(attention._Call._fields))._replace(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            rotary_dim=size,
            window=window,
            **dict.fromkeys(("is_fused_qkv", "update_kv_cache", "mask_type", "layer", "paged_context"), 1),
            q_scaling=0.5,
            quant_mode=0,
            block_size=BLOCK,
            max_num_requests=16,
            workspace=torch.zeros(0, dtype=torch.int8, device=device.DEVICE),
            pool_pointers=self.cache.get_block_pool_pointers(),
            pool_mapping=self.cache.get_layer_to_pool_mapping(),
            position_type=position_type,
            rotary_cos_sin=torch.stack([angles.cos(), angles.sin()], -1),
            beam_width=width,
            indirection=on_device([[[0] * LONGEST] * width] * len(prompts)),
        )

    def call(self, chunks=(), generating=()):
        """`chunks` are (request, new tokens, length), and `generating` are (request, length)."""
        rows = [(0, new, length) for _, new, length in chunks]
        for request, length in generating:
            self.cache.add_token(request)
            rows += [(1, self.prompts[request], length)] * self.width
        offsets = torch.full((1, 32, 2, LONGEST // BLOCK), device.POISON, dtype=torch.int32)
        self.cache.copy_batch_block_offsets(offsets, [chunk[0] for chunk in chunks], 1, 0)
        self.cache.copy_batch_block_offsets(offsets, [row[0] for row in generating], self.width, len(chunks))
        kinds, prompts, lengths = torch.tensor(rows, dtype=torch.int32).T.contiguous()
        tokens, fixed = sum(1 if kind else new for kind, new, _ in rows), self.fixed
        return fixed._replace(
            qkv=random(tokens, (fixed.heads + 2 * fixed.kv_heads) * fixed.head_size),
            output=random(tokens, fixed.heads * fixed.head_size).fill_(torch.nan),
            host_request_types=kinds,
            host_prompt_lengths=prompts,
            host_lengths=lengths,
            prompt_lengths=prompts.to(device.DEVICE),
            lengths=lengths.to(device.DEVICE),
            block_offsets=offsets.to(device.DEVICE),
        )

    def run(self, *rows):
        call = self.call(*rows)
        attention.attention(*call)
        assert call.output.isfinite().all()
        faults.raise_pending()
        return call.output


@pytest.mark.parametrize(
    ("shape", "width", "window", "position_type"),
    [
        (SHAPES[0], 1, LONGEST, 0),
        (SHAPES[1], 1, 40, 2),
        (SHAPES[2], 1, LONGEST, 1),
        (SHAPES[2], 3, LONGEST, 2),
    ],
)
def test_prompts_chunks_and_generation_rows(shape, width, window, position_type):
    def run():
        layer = Layer(shape, [31, 530, 70], width, window, position_type)
        outputs = [layer.run([(0, 31, 31), (1, 530, 530), (2, 40, 40)])]
        outputs.append(layer.run([(2, 30, 70)], [(0, 32), (1, 531)]))
        layer.fixed.indirection[0, :, 31] = layer.fixed.indirection[1, :, 530] = width - 1
        outputs.append(layer.run([], [(0, 33), (1, 532), (2, 71)]))
        return [*outputs, layer.cache.get_unique_primary_pool()]

    assert_same_as_plain(run)


def test_a_graph_follows_the_lengths_on_the_device():
    def run():
        layer, graph = Layer(SHAPES[0], [300, 64]), graphs.SegmentedGraph()
        layer.run([(0, 300, 300), (1, 64, 64)])
        call = layer.call([], [(0, 301), (1, 65)])
        attention.attention(*call)
        with torch.cuda.graph(graph):
            attention.attention(*call)
        call.lengths.add_(1)
        call.output.zero_()
        graph.replay()
        return [call.output]

    assert_same_as_plain(run)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("lengths", "beyond the block table"),
        ("block_offsets", "outside the KV"),
        ("indirection", "names a beam"),
    ],
)
def test_a_bad_index_raises(field, message):
    layer = Layer(SHAPES[2], [40], width=2 if field == "indirection" else 1)
    layer.run([(0, 40, 40)])
    layer.run([], [(0, 41)])
    call = layer.call([], [(0, 42)])
    getattr(call, field).fill_(device.POISON)
    attention.attention(*call)
    call.output.cpu()
    with pytest.raises(IllegalAccess, match=message):
        faults.raise_pending()


@pytest.mark.skipif(hosts.why_absent("source") is not None, reason="needs upstream's source")
def test_an_engine_in_bfloat16_picks_the_best_tokens_but_for_rounding(engines, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "vocab_size": models.VOCAB_SIZE}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**sizes, **counts, max_position_embeddings=256, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    models.tokenizer("llama").save_pretrained(tmp_path)
    engine = plain_engine(engines, str(tmp_path), **PADDED_GRAPHS)
    batch = [Request(models.prompt(length, length), max_tokens=40, end_id=-1) for length in (5, 32, 70)]
    for request, answer in zip(batch * 2, engine.generate(batch) + engine.generate(batch), strict=True):
        (tokens,) = answer.tokens
        logits = models.model(str(tmp_path))(torch.tensor([request.prompt + tokens[:-1]])).logits[0, -40:]
        assert (logits.max(-1).values - logits[range(40), tokens]).max() < 0.15 * logits.std()


@pytest.mark.parametrize("bias", [0, 1])
def test_norms(bias):
    def run():
        x, residual, weight = random(5, 200), random(5, 200), random(200)
        flashinfer._add_and_norm(bias, x, residual, weight, 1e-6)
        return x, residual, flashinfer._norm(bias, random(5, 3, 400)[..., :200], weight, 1e-6)

    assert_same_as_plain(run)


@pytest.mark.parametrize("neox", [False, True])
def test_the_norm_and_rotation_of_queries_and_keys(neox):
    def run():
        qkv, positions = random(3, 10 * 64), on_device([0, 7, 900])
        weights = random(64), random(64)
        pointwise.fused_qk_norm_rope(
            qkv, 6, 2, 2, 64, 64, 1e-6, *weights, 1e6, neox, positions, 1, 0, 0, 1, True
        )
        return [qkv]

    assert_same_as_plain(run)
