import ast

CREATOR = "_torch.pyexecutor._util:KvCacheCreator"
WINDOW = "_torch.pyexecutor.resource_manager:KVCacheManager.get_max_atten_window_upper_bound"

PIN = "dd7e9148d3e0"


def apply(draft):
    for target in (CREATOR, WINDOW):
        draft.need(target, "from tensorrt_llm.decoding.serving.state import current")
    for name in ("_create_dummy_context_requests", "_create_dummy_mm_context_request"):
        draft.edit(
            f"{CREATOR}.{name}",
            (ast.Assign, "_max_beam_width"),
            """
            ...
            if self._model_engine.ext.has_rows:
                # The estimate's cache has a block for each row already.
                max_beam_width = 1
            """,
        )
    draft.edit(
        f"{CREATOR}._create_kv_cache_manager",
        (ast.Assign, "kv_cache_manager_cls"),
        """
        token = current.set(model_engine.ext)
        try:
            ...
        finally:
            current.reset(token)
        """,
    )
    draft.edit(
        WINDOW,
        None,
        """
        if (state := current.get()) is not None and state.has_rows:
            # Admission counts a wider request's blocks itself.
            max_beam_width = 1
        """,
    )
