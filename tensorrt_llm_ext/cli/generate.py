"""Continue a text with a Hugging Face model, and print the beams with their scores.

A score is the sum of the tokens' log-probabilities. Needs neither a GPU nor TensorRT-LLM.
"""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from . import files

_MARKER = "<embeds>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", nargs="*", metavar="TEXT", help="each is a prompt of its own; - reads standard input")
    add("--model", required=True, metavar="NAME_OR_DIR", help="a Hugging Face model")
    add("--beams", type=positive, default=1, metavar="N", help="beam width (default: 1, greedy)")
    add("--max-tokens", type=positive, default=32, metavar="N", help="most new tokens (default: 32)")
    add("--stop", action="append", metavar="TEXT", help="end a beam at this text; may be repeated")
    add("--length-penalty", type=float, metavar="X", help="rank beams by score / length**X (default: 0)")
    add("--chat", action="store_true", help="send the text as a user's message, in the chat template")
    add("--json", action="store_true", help="print one line of JSON for each prompt")
    add(
        "--embeds",
        action="append",
        default=[],
        metavar="FILE",
        help="[rows, hidden] embeddings from FILE.npy or FILE.safetensors[:NAME]; may be repeated. "
        f"Each takes the place of the next {_MARKER} in the text, or with none there goes before it",
    )
    constrain = parser.add_argument_group("constraints").add_mutually_exclusive_group().add_argument
    constrain("--regex", metavar="PATTERN", help="the output matches this pattern")
    constrain("--json-schema", metavar="FILE", help="the output is JSON that fits this schema")
    constrain("--choices", metavar="FILE", help="the output is one of this file's lines")
    add = parser.add_argument_group("engine").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--dtype", default="auto", choices=("auto", "float32", "bfloat16", "float16"))
    add("--max-seq-len", type=positive, metavar="N", help="most tokens in all (default: the model's)")


def run(args: argparse.Namespace) -> int:
    # What can be wrong without the model comes first: loading it takes a while.
    if not args.prompts and not args.embeds:
        raise ValueError("give a text to continue, or - to read it from standard input")
    texts = [sys.stdin.read() if text == "-" else text for text in args.prompts or [""]]
    marked = [_with_markers(text, len(args.embeds)) for text in texts]
    embeddings = [files.read_embeddings(source) for source in args.embeds]
    constraint = _constraint(args)

    import transformers

    from ..embedded import LLM, RequestError, SamplingParams

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()

    params = SamplingParams(
        max_tokens=args.max_tokens,
        use_beam_search=True,
        n=args.beams,
        stop=args.stop,
        length_penalty=args.length_penalty,
        add_special_tokens=not args.chat,  # the template has them
        logits_processor=constraint,
    )
    with LLM(
        args.model,
        max_beam_width=args.beams,
        max_batch_size=min(len(texts), 64),
        max_seq_len=args.max_seq_len,
        enable_chunked_prefill=True,
        dtype=args.dtype,
        device=args.device,
    ) as llm:
        if args.chat:
            marked = [_as_chat(text, llm.tokenizer) for text in marked]
        try:
            prompts = [_with_embeddings(text, embeddings) for text in marked]
            results = llm.generate(prompts, params, use_tqdm=sys.stderr.isatty())
        except RequestError as error:
            raise ValueError(error) from None
    for text, result in zip(texts, results, strict=True):
        print(_as_json(text, result.outputs) if args.json else _as_table(text, result.outputs))
    return 0


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got '{text}'")
    return int(text)


def _constraint(args: argparse.Namespace) -> Any:
    from ..processors import Choice, JsonSchema, Regex

    if args.json_schema is not None or args.regex is not None:
        import llguidance  # noqa: F401 - its absence is told now, with the extra that brings it
    if args.json_schema is not None:
        return JsonSchema(files.read_schema(args.json_schema))
    if args.choices is not None:
        return Choice(files.read_choices(args.choices))
    return None if args.regex is None else Regex(args.regex)


def _with_markers(text: str, count: int) -> str:
    marked = text.count(_MARKER)
    if not count or marked == count:
        return text
    if marked:
        raise ValueError(f"the text has {marked} {_MARKER} for {count} --embeds: give one for each")
    return _MARKER * count + text


def _with_embeddings(text: str, embeddings: list[Any]) -> Any:
    from ..prompts import mixed_prompt

    if not embeddings:
        return text
    first, *others = text.split(_MARKER)
    parts = [first, *(part for pair in zip(embeddings, others, strict=True) for part in pair)]
    return mixed_prompt(*(part for part in parts if not isinstance(part, str) or part))


def _as_chat(text: str, tokenizer: Any) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("--chat needs a chat template, and this model has none")
    message = {"role": "user", "content": text}
    return tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)


def _as_json(prompt: str, outputs: list[Any]) -> str:
    fields = ("text", "token_ids", "cumulative_logprob", "finish_reason", "stop_reason")
    beams = [{name: getattr(output, name) for name in fields} for output in outputs]
    return json.dumps({"prompt": prompt, "outputs": beams})


def _as_table(prompt: str, outputs: list[Any]) -> str:
    lines = [_quoted(prompt)]
    for rank, output in enumerate(outputs, 1):
        lines.append(
            f"{rank:3}  {output.cumulative_logprob:9.4f}  {output.finish_reason:6}  {_quoted(output.text)}"
        )
    return "\n".join(lines)


def _quoted(text: str) -> str:
    """On one line, with leading spaces visible."""
    return json.dumps(text, ensure_ascii=False)
