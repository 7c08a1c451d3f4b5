"""LoRA's grouped matrix products, after thop/loraOp.cpp."""

import functools

import torch

from .. import graphs
from ..bindings.lora import MATRICES
from ..device import is_native_float32
from ..errors import check, in_bounds

_CONTEXT = 0
_filled = {}  # by the address of a table of pointers: the product that it stands for


def _product(x, down, up):
    check(not is_native_float32(x), "Invalid dtype, only supports float16, bfloat16")
    in_bounds(down in MATRICES and up in MATRICES, "a pointer to no adapter's weights")
    return x @ MATRICES[down].T @ MATRICES[up].T


def grouped_gemm(x, request_types, ranks, pointers, prompt_lengths, output_sizes, *options):
    """Each module has one rank and three pointers for each row of the batch."""
    rows = len(ranks[0])
    in_bounds(rows <= len(request_types), "more LoRA entries than rows")
    kinds, lengths = request_types.tolist(), prompt_lengths.tolist()
    tokens = [lengths[row] if kinds[row] == _CONTEXT else 1 for row in range(rows)]
    check(
        sum(tokens) == len(x),
        f"LoraParams and input dims don't match, lora tokens {sum(tokens)} input tokens {len(x)}",
    )
    outputs = []
    for module_ranks, table, size in zip(ranks, pointers, output_sizes, strict=False):
        entries = zip(x.split(tokens), module_ranks.tolist(), table.view(-1, 3).tolist(), strict=True)
        parts = [
            _product(part, *at[:2]) if rank else x.new_zeros(len(part), size) for part, rank, at in entries
        ]
        outputs.append(torch.cat(parts))
    return outputs


def fill_and_reorder(in_sizes, out_sizes, a_pointers, *args):
    """Under graphs, the first of two ops. It turns tensors into pointers, so here it only hands them on."""
    counts, _, starts, _, columns, downs, ups, x, order, _, output, _ = args[-12:]
    in_bounds(len(order) == len(x), "more rows than LoRA's table of their order")
    tensors = x, order, counts, starts, columns, downs, ups, output
    _filled[a_pointers.data_ptr()] = functools.partial(_by_slot, *tensors)


def grouped_gemm_in_graph(in_sizes, out_sizes, a_pointers, *args):
    graphs.launch_on_host(_filled.pop(a_pointers.data_ptr()))


def _by_slot(x, order, counts, starts, columns, downs, ups, output):
    x = x[order]  # the rows of one adapter lie together, and those with none come last
    output.zero_()
    for column, *pointers in zip(columns.tolist(), downs.tolist(), ups.tolist(), strict=True):
        for start, count, down, up in zip(starts.tolist(), counts.tolist(), *pointers, strict=False):
            if count and down:
                product = _product(x[start : start + count], down, up)
                output[start : start + count, column : column + product.shape[1]] = product


def _tensors(names):
    return ", ".join(f"Tensor {name}" for name in names.split())


# The native schemas mark nothing as written. A recorded graph has to know.
OPS = {
    "lora_grouped_gemm(Tensor x, Tensor types, Tensor[] ranks, Tensor[] pointers, Tensor lengths, "
    "int[] sizes, bool ta, bool tb, int max_rank, int index, bool packed) -> Tensor[]": grouped_gemm,
    "lora_group_gemm_param_fill_row_reorder_fusion(Tensor(a!) in_sizes, "
    f"{_tensors('out_sizes a d d2 lda ldd ldb2 ldd2 splits reordered')}, "
    "int slots, int max_rank, int out_size, int in_size, int rows, "
    f"{_tensors('counts ranks starts sizes columns b b2 x order middle output')}, "
    "ScalarType dtype) -> ()": fill_and_reorder,
    f"lora_grouped_gemm_cuda_graph(Tensor(a!) in_sizes, {_tensors('out_sizes a b d b2 d2')}, int problems, "
    f"{_tensors('lda ldb ldd ldb2 ldd2 max_in max_out splits')}, "
    "ScalarType dtype, int min_kn, int slices=16) -> ()": grouped_gemm_in_graph,
}
