import ast

ALL_REDUCE = "_torch.distributed.ops:AllReduce"

PIN = "ae2ba87ef58b"


def apply(draft):
    draft.need("plugin.plugin:force_all_reduce_deterministic")
    draft.need(ALL_REDUCE, "import functools", "import math")
    draft.need(ALL_REDUCE, "from tensorrt_llm._utils import get_sm_version")
    draft.need(ALL_REDUCE, "from tensorrt_llm.plugin.plugin import force_all_reduce_deterministic")
    draft.edit(
        ALL_REDUCE,
        None,
        '''
        @functools.lru_cache(maxsize=256)
        def _needs_nccl(strategy, fusion_op, shape, dtype, ranks) -> bool:
            """Whether the custom kernels would throw or overrun. All ranks agree."""
            if strategy in (AllReduceStrategy.NCCL, AllReduceStrategy.NCCL_SYMMETRIC,
                            AllReduceStrategy.UB, AllReduceStrategy.LOWPRECISION):
                return False
            dtypes = [torch.float16, torch.bfloat16]
            if fusion_op not in (AllReduceFusionOp.RESIDUAL_RMS_NORM_QUANT_NVFP4,
                                 AllReduceFusionOp.RESIDUAL_RMS_NORM_OUT_QUANT_NVFP4):
                dtypes.append(torch.float32)
            if not shape or dtype not in dtypes or ranks not in (2, 4, 8, 16):
                return True
            # A thread takes 16 bytes, and a cluster of blocks serves a row.
            threads, rest = divmod(shape[-1], 16 // dtype.itemsize)
            blocks = math.gcd(threads, 8) if get_sm_version() >= 90 else 1
            fewest = 1 if strategy == AllReduceStrategy.ONESHOT else ranks
            if rest or not fewest <= threads <= 1024 * blocks:
                return True
            # The op's size check reads only the first and last dimensions, and takes
            # a wrong limit for deterministic runs.
            workspace = CustomAllReduceHelper.max_workspace_size_auto(
                ranks, support_deterministic=False)
            return math.prod(shape) * dtype.itemsize > workspace and (
                len(shape) > 2 or force_all_reduce_deterministic())


        ...
        ''',
    )
    draft.edit(
        f"{ALL_REDUCE}.forward",
        (ast.If, "allreduce_strategy", "MNNVL"),
        """
        ...
        if not torch.compiler.is_compiling() and _needs_nccl(
                allreduce_strategy, all_reduce_params.fusion_op, input.shape,
                input.dtype, self.mapping.tp_size):
            allreduce_strategy = AllReduceStrategy.NCCL
        """,
    )
