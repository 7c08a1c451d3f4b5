"""Shows an operator what the overlay does in a server: `/ext/status`, and counters for Prometheus."""

from __future__ import annotations

import asyncio
import functools
import json
import sys
from collections import Counter
from typing import TYPE_CHECKING

from ..seams import features, names, serve, workers
from ..telemetry import logger
from .record import Patch
from .trial import Failed, Trial, problem

if TYPE_CHECKING:
    from fastapi import Request, Response
    from starlette.types import ASGIApp, Receive, Scope, Send

    from ..seams.api import Llm, Server

PATCH = Patch(
    name="server_status",
    fault="A running server does not say which patches apply, or what the overlay has counted.",
    report="none: only an overlay needs this",
    remove_when="the other patches are gone",
    can_change_tokens=False,
    overlay_only=True,
)

_PACKAGE = __name__.partition(".")[0]
_SECONDS_FOR_COUNTS = 5
#: Features, each named after its patch. The first need our sampler.
_OF_THE_SAMPLER = ("mixed_widths", "logits_processors", "penalties", "guided_decoding")
_FEATURES = (*_OF_THE_SAMPLER, "prompt_embeds", "request_fields")
#: On the page from the start, so that an alert sees the first event.
_ALWAYS_SHOWN = ("refusals", "failed_requests", "internal_errors")


@PATCH.on(serve.SERVER_BUILT)
def add_status_route(server: Server) -> None:
    from fastapi.responses import JSONResponse

    def get_status(request: Request) -> Response:  # not a coroutine, so it gets a thread to wait in
        return JSONResponse(_status(server.llm))

    server.app.add_route("/ext/status", get_status, methods=["GET"])
    if page := serve.prometheus_page(server):
        page.app = functools.partial(_Counters(server.llm).then, page.app)


def _status(llm: Llm) -> dict[str, object]:
    from ..processors import registry

    package, tokenizer = sys.modules[_PACKAGE], features.inner_tokenizer(llm.tokenizer)
    return {
        "versions": {_PACKAGE: package.__version__, "tensorrt_llm": names.VERSION},
        "features": {
            name: package.status()[name].state.fault_is_gone and _suits(name, llm) for name in _FEATURES
        },
        "max_beam_width": llm.args.max_beam_width,
        "patches": {
            name: {"state": finding.state.value, "reason": finding.reason}
            for name, finding in package.status().items()
        },
        "processors": registry.signatures(),
        "catalogues": {
            name: {
                "items": each.tokenized(tokenizer).catalogue.size,
                "changeable": registry.is_changeable(name),
            }
            for name, each in registry.catalogues().items()
        },
        "counters": _counts(llm),
    }


def _suits(feature: str, llm: Llm) -> bool:
    """Whether the engine's settings allow it."""
    from .prompt_embeds.prompts import obstacle_to_embeddings

    if feature == "prompt_embeds":
        return obstacle_to_embeddings(llm, None, False) is None
    if feature in _OF_THE_SAMPLER:
        return features.samples_our_way(llm.args)
    return True


def _counts(llm: Llm) -> dict[str, int] | None:
    """None if the worker doesn't answer, which is when the rest of the page is needed most."""
    try:
        counts: Counter[str] = sum(workers.counts_of(llm, _SECONDS_FOR_COUNTS), Counter())
    except Exception as error:
        logger.warning("The worker's counters can't be read: %r", error)
        return None
    return dict.fromkeys(_ALWAYS_SHOWN, 0) | counts


class _Counters:
    """Brings a Prometheus counter up to date before each scrape. The page collects it from its own files."""

    def __init__(self, llm: Llm) -> None:
        import prometheus_client

        self._llm, self._shown = llm, Counter[str]()
        self._events = prometheus_client.Counter(
            f"{_PACKAGE}_events", "Events that the overlay has counted.", ["event"], registry=None
        )

    async def then(self, page: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        for event, count in (await asyncio.to_thread(_counts, self._llm) or {}).items():
            news = max(0, count - self._shown[event])  # an earlier scrape may be answered later
            self._events.labels(event).inc(news)
            self._shown[event] += news
        await page(scope, receive, send)


@PATCH.verified_on(needs=())
def case(trial: Trial) -> str:
    status, body = trial.get("/ext/status")
    if status != 200:
        raise problem(body)
    if (found := json.loads(body))["patches"][PATCH.name]["state"] != "applied" or found["counters"] is None:
        raise Failed(f"/ext/status gave {body}")
    return "/ext/status has the patches and the counters"
