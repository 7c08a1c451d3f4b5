"""Starts `python -m tensorrt_llm_ext serve`, and notes what the `openai` client gets from it.

`python -m tests.integration.serve_client FILE HOST ARGUMENTS...` writes the notes to FILE. It runs beside the
server because that one's network namespace has only its own loopback.
"""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import openai

PROMPT = "The quick brown fox"
MESSAGES = [{"role": "user", "content": "She sells sea shells"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "age": {"type": "integer", "minimum": 10, "maximum": 99}},
    "required": ["ok", "age"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},  # random weights would write white space for ever
}
GOOD = {
    # It ends on a whole character: upstream's stream would leave out half of one.
    "plain": {"max_tokens": 9, "temperature": 0},
    "beams": {"max_tokens": 12, "use_beam_search": True, "n": 3},
    "best_of": {"max_tokens": 12, "use_beam_search": True, "n": 2, "best_of": 4},
    "schema": {
        "max_tokens": 30,
        "use_beam_search": True,
        "n": 2,
        "response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}},
    },
}
#: Each with words that its refusal must hold.
BAD = {
    "too_wide": ({"use_beam_search": True, "n": 5}, "max_beam_width"),
    "too_large": ({"use_beam_search": True, "n": 4, "max_tokens": 2000}, "KV cache"),
    "bad_regex": ({"response_format": {"type": "regex", "regex": "(a"}}, "regex"),
}
#: Far more steps than pass while the server notices that a client has gone.
HOG_TOKENS = 1900
#: The request that pads graphs keeps its block in an idle engine.
IDLE_BLOCKS = 1
WAYS = [(api, stream) for api in ("completions", "chat") for stream in (False, True)]


def key(*parts):
    return " ".join(map(str, parts))


def create(client, api, stream, fields, prompt=PROMPT):
    if api == "chat":
        return client.chat.completions.create(model="m", messages=MESSAGES, stream=stream, extra_body=fields)
    return client.completions.create(model="m", prompt=prompt, stream=stream, extra_body=fields)


async def ask(client, api, stream, fields, prompt=PROMPT):
    """Each choice's text and finish reason, or the error."""
    choices = {}
    try:
        response = await create(client, api, stream, fields, prompt)
        for chunk in [chunk async for chunk in response] if stream else [response]:
            for choice in chunk.choices:
                text = choice.text if api != "chat" else (choice.delta if stream else choice.message).content
                before = choices.get(choice.index, [""])[0]
                choices[choice.index] = [before + (text or ""), choice.finish_reason]
    except openai.APIError as error:
        return {"status": getattr(error, "status_code", None), "error": str(error)}
    return [choices[index] for index in sorted(choices)]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return response.read()


async def latest_steps(client, url):
    """The statistics of the steps since the last call, a small request's among them, oldest first."""
    steps = []
    while not steps:  # the server gives up on a slow worker, and answers with none
        await ask(client, "completions", False, {"max_tokens": 4, "ignore_eos": True})
        steps = json.loads(await asyncio.to_thread(fetch, f"{url}/metrics"))
    return sorted(steps, key=lambda step: step["iter"])


async def progress_of_beams(url, has_status):
    """It changes once beams are running. Some versions give no statistics until the engine is idle."""
    if has_status:
        return json.loads(await asyncio.to_thread(fetch, f"{url}/ext/status"))["counters"]["steps.width_2"]
    steps = json.loads(await asyncio.to_thread(fetch, f"{url}/metrics"))
    return any(step["kvCacheStats"]["usedNumBlocks"] > IDLE_BLOCKS + 1 for step in steps)


async def drop(client, url, stream, has_status):
    """Hangs up on a long request. The steps from its start until the cache is empty, at most its length."""
    start = (await latest_steps(client, url))[-1]["iter"]
    hog = {"max_tokens": HOG_TOKENS, "ignore_eos": True, "use_beam_search": True, "n": 2}
    before = await progress_of_beams(url, has_status)
    answer = asyncio.create_task(ask(client, "completions", stream, hog))
    while await progress_of_beams(url, has_status) == before:
        assert not answer.done(), answer.result()
    answer.cancel()
    while True:
        last = (await latest_steps(client, url))[-1]
        steps, blocks = last["iter"] - start, last["kvCacheStats"]["usedNumBlocks"]
        if blocks <= IDLE_BLOCKS or steps >= HOG_TOKENS:
            return {"steps": steps, "blocks": blocks}


async def visit(url, has_status):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="-", max_retries=0, timeout=90, http_client=http
    )
    everything = GOOD | {name: fields for name, (fields, _) in BAD.items()}
    asks = {key(name, *way): ask(client, *way, everything[name]) for name in everything for way in WAYS}
    asks["several prompts"] = ask(client, "completions", True, BAD["too_wide"][0], [PROMPT, PROMPT])
    notes = dict(zip(asks, await asyncio.gather(*asks.values()), strict=True))
    for stream in (False, True):
        notes[key("dropped", stream)] = await drop(client, url, stream, has_status)
    named = {"max_tokens": 3, "logits_processors": [{"name": "always", "args": {"token": 5}}]}
    notes["named"] = await ask(client, "completions", False, named)
    shop = {"catalogue": {"name": "shop", "exclude": ["red hat"]}}
    notes["catalogue"] = await ask(client, "chat", False, GOOD["beams"] | {"n": 2} | shop)
    if has_status:
        notes["prometheus"] = [fetch(f"{url}/prometheus/metrics").decode() for _ in range(2)]
        notes["status"] = json.loads(fetch(f"{url}/ext/status"))
    return notes


def main(file, host, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen([sys.executable, "-m", "tensorrt_llm_ext", "serve", *arguments, *address])
    try:
        while True:
            assert server.poll() is None, "the server did not start"
            with contextlib.suppress(OSError):
                fetch(f"{url}/health")
                break
            time.sleep(0.3)
        notes = asyncio.run(visit(url, has_status=host != "fork"))
    finally:
        server.send_signal(signal.SIGINT)
        status = server.wait()
    with open(file, "w") as output:
        json.dump({**notes, "exit status": status}, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
