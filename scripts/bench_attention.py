"""Times a decoding step's attention on a GPU: shared-prompt attention, beside FlashInfer's build of XQA.

    pip install --no-deps flashinfer-python==0.6.1 apache-tvm-ffi==0.1.6
    python scripts/bench_attention.py [--generated 16] [--model llama-8b] [--fp8]

Both read the same paged cache, in which a request's beams share the prompt's blocks. Ours also rotates the
new query and key and writes the cache, which XQA is spared. Each figure is the median time of a CUDA graph
that holds all layers, each with a cache of its own.
"""

import argparse
import statistics
import sys

import torch

from tensorrt_llm_ext.kernels.shared_prompt import AttentionShape, Beams, PagedCache, SharedPromptAttention

#: (requests, width, prompt)
SHAPES = [(16, 4, 512), (16, 8, 2048), (8, 32, 1024), (4, 128, 4096)]
#: (layers, heads, KV heads)
MODELS = {"qwen3-1.7b": (28, 16, 8), "llama-8b": (32, 32, 8)}
HEAD_SIZE, BLOCK, REPEATS = 128, 32, 20


class Step:
    def __init__(self, model, requests, width, prompt, generated, cache_dtype=torch.bfloat16):
        layers, heads, kv_heads = MODELS[model]
        self.shape = AttentionShape(heads, kv_heads, HEAD_SIZE, BLOCK, torch.bfloat16, cache_dtype, HEAD_SIZE)
        self.rows, self.length = requests * width, prompt + generated
        self.beams = [Beams(request * width, width, prompt) for request in range(requests)]
        shared, own = prompt // BLOCK, -(-self.length // BLOCK) - prompt // BLOCK
        blocks = torch.randperm(requests * shared + self.rows * own, dtype=torch.int32)
        prompts = blocks[: requests * shared].view(requests, shared).repeat_interleave(width, dim=0)
        self.blocks = torch.cat((prompts, blocks[requests * shared :].view(self.rows, own)), dim=1)
        self.offsets = torch.stack((2 * self.blocks, 2 * self.blocks + 1), dim=1)
        self.lengths = torch.full((self.rows,), self.length, dtype=torch.int32)
        size = (len(blocks), 2, kv_heads, BLOCK, HEAD_SIZE)
        self.pools = [torch.randn(size, dtype=torch.bfloat16).to(cache_dtype) for _ in range(layers)]
        sizes = [count * HEAD_SIZE for count in (heads, kv_heads, kv_heads)]
        self.qkv = torch.randn(self.rows, sum(sizes), dtype=torch.bfloat16).split(sizes, dim=1)
        self.output = torch.empty(self.rows, sizes[0], dtype=torch.bfloat16)
        tokens = requests * prompt + self.rows * generated
        self.bytes = layers * tokens * 2 * sizes[1] * cache_dtype.itemsize
        self.operations = layers * self.rows * self.length * sizes[0] * 4

    def time_ours(self, beams):
        attention = SharedPromptAttention(self.shape, self.rows, self.output.device)
        attention.plan(beams)
        angles, scale = torch.rand(self.length, HEAD_SIZE // 2), torch.ones(1)
        cos_sin = torch.stack((angles.cos(), angles.sin()), dim=-1)

        def layer(pool):
            cache = PagedCache(pool, pool, self.offsets, self.lengths, scale)
            attention(*self.qkv, self.output, cache, HEAD_SIZE**-0.5, cos_sin)

        return graph_us(lambda: [layer(pool) for pool in self.pools])

    def time_xqa(self):
        from flashinfer.decode import xqa_batch_decode_with_kv_cache as xqa

        query = self.qkv[0].contiguous().view(self.rows, -1, HEAD_SIZE)
        arguments = torch.zeros(2**28, dtype=torch.uint8), self.blocks, self.lengths, self.length
        options = {"bmm1_scale": HEAD_SIZE**-0.5, "out": self.output.view_as(query), "kv_layout": "HND"}
        return graph_us(lambda: [xqa(query, pool, *arguments, **options) for pool in self.pools])


def graph_us(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3


def ceilings():
    """Bytes per µs of a large copy, reads and writes together, and operations per µs of a large product."""
    source, matrix = torch.randn(2**28), torch.randn(8192, 8192, dtype=torch.bfloat16)
    target = torch.empty_like(source)
    copy, product = graph_us(lambda: torch.neg(source, out=target)), graph_us(lambda: matrix @ matrix)
    return 2 * source.nbytes / copy, 2 * 8192**3 / product


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--generated", type=int, nargs="+", default=[16], help="each beam's own tokens")
    parser.add_argument("--model", choices=MODELS, default="qwen3-1.7b")
    parser.add_argument("--fp8", action="store_true", help="for the cache")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    with torch.device("cuda"):
        bandwidth, rate = ceilings()
        print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e6:.2f} TB/s, {rate / 1e6:.0f} TFLOP/s, {args}")
        print("| shape | generated | XQA, µs | ours | speed-up | floor | no beams |")
        for generated in args.generated:
            for shape in SHAPES:
                step = Step(
                    args.model, *shape, generated, torch.float8_e4m3fn if args.fp8 else torch.bfloat16
                )
                xqa, ours, idle = step.time_xqa(), step.time_ours(step.beams), step.time_ours([])
                floor = max(step.bytes / bandwidth, step.operations / rate)
                print(
                    f"| {' × '.join(f'{size:,}' for size in shape)} | {generated} | {xqa:,.0f} | {ours:,.0f} "
                    f"| {xqa / ours:.1f}× | {floor:,.0f} | {idle:.0f} |"
                )


if __name__ == "__main__":
    main()
