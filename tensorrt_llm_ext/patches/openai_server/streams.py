"""Tells an HTTP client why its streamed request failed.

The worker refuses a request only after the server has begun to answer it. So a stream's status waits for its
first chunk: a failure before that is a 400, and a later one is an error event, as OpenAI's clients expect.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ...seams import names, respond, serve
from . import PATCH

if TYPE_CHECKING:
    from starlette.responses import Response
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

    from ...seams.api import Server


class _Answer:
    """The response to one HTTP request."""

    def __init__(self, send: Send) -> None:
        import anyio

        self._send = send
        self.is_stream = False
        self.held_start: Message | None = None
        self.error: Exception | None = None
        self.handler = anyio.CancelScope()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and _starts_stream(message):
            self.is_stream, self.held_start = True, message
            return
        if self.held_start is not None:
            start, self.held_start = self.held_start, None
            await self._send(start)
        await self._send(message)


_answer: ContextVar[_Answer | None] = ContextVar("answer", default=None)


class StreamErrors:
    """ASGI middleware. `respond` makes the server's error response from a message."""

    def __init__(self, app: ASGIApp, respond: Callable[[str], Response]) -> None:
        self._app, self._respond = app, respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        answer = _Answer(send)
        token = _answer.set(answer)
        try:
            with answer.handler:
                await self._app(scope, receive, answer.send)
        except Exception:
            if answer.error is None:
                raise
        finally:
            answer.is_stream = False  # tasks that outlive the request still see this answer
            _answer.reset(token)
        if answer.error is None:
            return None
        response = self._respond(str(answer.error))
        if answer.held_start is not None:
            return await response(scope, receive, send)
        event = b'data: {"error": %b}\n\ndata: [DONE]\n\n' % bytes(response.body)
        return await send({"type": "http.response.body", "body": event})


@PATCH.on(serve.SERVER_BUILT)
def watch_streams(server: Server) -> None:
    server.app.add_middleware(StreamErrors, respond=server.create_error_response)


@PATCH.on(respond.RAISING)
def end_stream(error: Exception) -> None:
    """Ends the stream, if any, for which the result that raises `error` was being read."""
    answer = _answer.get()
    if isinstance(error, names.RequestError) and answer and answer.is_stream and answer.error is None:
        answer.error = error
        # With several prompts the error stays in a task of its own, and the handler would wait for ever.
        answer.handler.cancel()


def _starts_stream(message: Message) -> bool:
    return dict(message.get("headers", ())).get(b"content-type", b"").startswith(b"text/event-stream")
