import ast

from scripts.upstreaming.edits import Move, Statement

PIN = "cc39a7fca7cd"
EDITS = [
    Move(
        "_torch.pyexecutor.py_executor:PyExecutor._executor_loop_pp",
        Statement(ast.Assign, "_add_inflight_ids"),
        Statement(ast.Expr, "prepare_resources"),
        "Block reuse may have made a chunk the last one.",
    ),
]
