from scripts.upstreaming.edits import After, Import, Include, InPlace, condition

ALL_REDUCE = "_torch.distributed.ops:AllReduce"

EDITS = [
    InPlace(
        "forward",
        "8ad1d22264e3",
        [
            Include(ALL_REDUCE, "trtllm.allreduce:needs_nccl"),
            Import(ALL_REDUCE, "from tensorrt_llm.decoding.telemetry import counts"),
            After(
                f"{ALL_REDUCE}.forward",
                condition("allreduce_strategy", "MNNVL"),
                """
                if needs_nccl(self, input, all_reduce_params):
                    counts["allreduce_fallbacks"] += 1
                    allreduce_strategy = AllReduceStrategy.NCCL
                """,
            ),
        ],
    ),
]
