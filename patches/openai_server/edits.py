"""The patch's other wrappers enclose their functions, and so are staged as decorators."""

from scripts.upstreaming.edits import Append, Include, InPlace, Prepend

EDITS = [
    InPlace(
        "create_server",
        "1f97443ea71a",
        [
            Append(
                "serve.openai_server:OpenAIServer.__init__",
                """
                self.app.add_middleware(serving.stream_errors.StreamErrors,
                                        respond=self.create_error_response)
                """,
            ),
        ],
    ),
    InPlace(
        "read_response_format",
        "6fdcdb726924",
        [
            Include(
                "serve.openai_protocol:_response_format_to_guided_decoding_params",
                "trtllm.response_format:with_bare_schema",
            ),
            Prepend(
                "serve.openai_protocol:_response_format_to_guided_decoding_params",
                "response_format = with_bare_schema(response_format)",
            ),
        ],
    ),
]
