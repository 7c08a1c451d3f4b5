import ast

PIN = "6e43dc75690f"


def apply(draft):
    draft.move(
        "_torch.pyexecutor.py_executor:PyExecutor._executor_loop_pp",
        (ast.Assign, "_add_inflight_ids"),
        (ast.Expr, "prepare_resources"),
        "Block reuse may have made a chunk the last one.",
    )
