"""The patch's other wrappers enclose their functions, and so are staged as decorators."""

from scripts.upstreaming.edits import Import, InPlace, Prepend

EDITS = [
    InPlace(
        "prompt_inputs",
        "90b5bf0d2d20",
        [
            Import(
                "inputs.data:prompt_inputs",
                "from tensorrt_llm.decoding.prompts.forms import is_embedding_prompt",
            ),
            Prepend(
                "inputs.data:prompt_inputs",
                """
                if is_embedding_prompt(inputs):
                    return inputs
                """,
            ),
        ],
    ),
    InPlace(
        "send_rows",
        "ac1c1c5b210c",
        [
            Prepend(
                "executor.executor:GenerationExecutor.generate_async",
                """
                if isinstance(prompt_token_ids,
                              serving.prompt_embeds_submit.TokensWithRows):
                    multimodal_params = prompt_token_ids.multimodal_params
                    prompt_token_ids = list(prompt_token_ids)
                """,
            ),
        ],
    ),
]
