import ast

SERVER = "serve.openai_server:OpenAIServer"

PIN = "d453a7043421"


def apply(draft):
    module, lines, server = draft.definition(SERVER)
    calls = (node for node in ast.walk(server) if isinstance(node, ast.Call))
    streams = [call.lineno - 1 for call in calls if ast.unparse(call.func) == "StreamingResponse"]
    # The two are equally long, so the arguments stay aligned.
    changed = ((at, at + 1, lines[at].replace("StreamingResponse", "await open_stream")) for at in streams)
    draft.splice(module, changed)
    draft.need(SERVER, "from tensorrt_llm.executor import RequestError")
    draft.edit(
        SERVER,
        None,
        '''
        async def open_stream(content: AsyncIterator[str],
                              media_type: str) -> StreamingResponse:
            """Waits for the first chunk, so that a refusal raises before status 200."""
            first = await anext(content)

            async def chunks():
                yield first
                try:
                    async for chunk in content:
                        yield chunk
                except RequestError as error:
                    body = OpenAIServer.create_error_response(str(error)).body
                    yield b'data: {"error": %b}\\n\\ndata: [DONE]\\n\\n' % body

            return StreamingResponse(chunks(), media_type=media_type)


        ...
        ''',
    )
    draft.edit(
        f"{SERVER}.openai_completion",
        (ast.AsyncFor, "result_queue"),
        """
        try:
            ...
        except Exception as error:
            # Left in this task, it would keep the reader waiting for ever.
            await result_queue.put(error)
        """,
    )
    draft.edit(
        f"{SERVER}.openai_completion",
        (ast.Assign, "result_queue", "output"),
        """
        ...
        if isinstance(output, Exception):
            raise output
        """,
    )
    draft.edit(
        "serve.openai_protocol:_response_format_to_guided_decoding_params",
        None,
        """
        # Read as a schema, the wrapper that OpenAI's clients send allows any JSON.
        wrapper = getattr(response_format, "json_schema", None) or {}
        if isinstance(wrapper.get("schema"), dict) and wrapper.keys() <= {
                "name", "description", "schema", "strict"}:
            response_format = response_format.model_copy(
                update={"json_schema": wrapper["schema"]})

        """,
    )
