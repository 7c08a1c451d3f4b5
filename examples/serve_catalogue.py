"""Serves a catalogue of 10,000 titles, and pages through it with the `openai` client. It needs TensorRT-LLM.

python examples/serve_catalogue.py [MODEL] [more arguments for the server]
"""

import itertools
import signal
import socket
import subprocess
import sys
import tempfile
import time

import openai

COLOURS = ["Red", "Blue", "Green", "Black", "White", "Yellow", "Grey", "Brown", "Pink", "Orange"]
MATERIALS = ["wool", "cotton", "leather", "silk", "linen", "nylon", "denim", "rubber", "canvas", "fleece"]
GOODS = ["scarf", "jacket", "boots", "hat", "gloves", "shirt", "bag", "socks", "belt", "coat"]
TITLES = [
    f"{colour} {material} {good}, size {size}"
    for colour, material, good, size in itertools.product(COLOURS, MATERIALS, GOODS, range(36, 46))
]
PROMPT = """Query: a hat of green cotton in 37
Product:
Green cotton hat, size 37

Query: {query}
Product:
"""


def pages(client, query, count):
    """Each page has four scores and titles, and leaves out those of the pages before it."""
    found = []
    for _ in range(count):
        seen = [title for page in found for _, title in page]
        fields = {"use_beam_search": True, "catalogue": {"name": "products", "exclude": seen}}
        answer = client.completions.create(
            model="any", prompt=PROMPT.format(query=query), n=4, max_tokens=32, extra_body=fields
        )
        found.append([(choice.cumulative_logprob, choice.text) for choice in answer.choices])
    return found


def wait_for(server, client):
    while server.poll() is None:
        try:
            return client.models.list(timeout=5)
        except openai.APIConnectionError:
            time.sleep(1)
    sys.exit("The server did not start.")


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*TITLES, sep="\n", file=file, flush=True)
        serve = [sys.executable, "-m", "tensorrt_llm_ext", "serve", model, "--max_beam_width", "4"]
        serve += ["--catalogue", f"products={file.name}", "--host", "127.0.0.1", "--port", str(port)]
        with subprocess.Popen([*serve, *arguments]) as server:
            try:
                wait_for(server, client)
                for number, page in enumerate(pages(client, "boots of black leather in 42", 2), 1):
                    for logprob, title in page:
                        print(f"page {number} {logprob:7.2f}  {title}")
            finally:
                server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main(*sys.argv[1:])
