"""Engines on altered copies of upstream's source: later interfaces, and mixtures of two versions."""

import contextlib
import importlib
import json
import sys
from pathlib import Path

import pytest

import tensorrt_llm_ext
from tensorrt_llm_ext.prompts import mixed_prompt
from tensorrt_llm_ext.seams import earlier
from tensorrt_llm_ext.seams.later import FORMS
from tensorrt_llm_ext.seams.scopes import Swapped
from tensorrt_llm_ext.seams.source import EXECUTOR, Site, SourceTree
from tensorrt_llm_ext.verify.in_engine import complete
from tests.conftest import RANKS
from tests.harness import Request, hosts, later, models, oracle, sources
from tests.harness.engines import EnginePool
from tests.harness.requests import sampling_params

from . import shared_prompt_reference
from . import test_shared_prompt_engine as sharing
from .test_earlier_versions import assert_has_every_feature
from .test_mixed_widths import record_passes

pytestmark = pytest.mark.skipif(not hosts.present(["source"]), reason="needs TensorRT-LLM's source")

CHUNKED = {"enable_chunked_prefill": True, "max_num_tokens": 64, "max_batch_size": 4}
GRAPHS = {"cuda_graph_config": {"batch_sizes": [1, 2]}}
NEWER = hosts.source_root()
LAYOUTS = {"august_2026": later.AUGUST_2026, "1.4": later.AUGUST_2026 + later.SINCE}


@pytest.fixture
def altered(monkeypatch):
    """`altered(make)` gives a pool of engines on the copy that `make(folder)` returns."""
    with sources.folder_to_run() as folder, contextlib.closing(EnginePool()) as pool:

        def use(make):
            monkeypatch.setenv("TRTLLM_SOURCE", str(make(folder).root))
            return pool

        yield use


def note_the_shape(request_id, logits, *_):
    raise ValueError(f"shape {list(logits.shape)}")


def negate(request_id, logits, *_):
    logits.neg_()


def seen_by(llm):
    """What the altered source has noted."""
    executor = llm._executor.engine
    return {**vars(executor.sampler.plain), **vars(executor.model_engine), **vars(executor)}


def assert_applied_once(engine):
    """Upstream has these fields and calls callables itself. Twice would not give these tokens."""
    prompt = models.prompt(3)
    (usual,) = oracle.expected_tokens("llama", Request(prompt, max_tokens=3))
    ours = {"no_repeat_ngram_size": 1, "bad_token_ids": usual[:1], "min_tokens": 4, "end_id": usual[1]}
    theirs = {"no_repeat_ngram_size": 1, "bad_words_ids": [usual[:1]], "min_new_tokens": 4}
    requests = [Request(prompt, width, max_tokens=6, repetition_penalty=1.3, **ours) for width in (1, 3)]
    oracle.assert_matches("llama", requests, engine.generate(requests), repetition_penalty=1.3, **theirs)

    requests = [Request(prompt, width, max_tokens=4, logits_processor=negate) for width in (1, 3)]
    negated = {"logits_processor": [lambda _, scores: -scores], "renormalize_logits": True}
    oracle.assert_matches("llama", requests, engine.generate(requests), **negated)


def assert_repeats_are_right(engine):
    """The second time only the last token of each prompt is left, and block reuse says so late."""
    tokens = models.prompt(11, 65)
    rows = models.model("llama").get_input_embeddings().weight.detach()[tokens[60:]]
    for width in (1, 3):
        plain = Request(tokens, width, max_tokens=5, ignore_eos=True)
        embedded = Request(mixed_prompt(tokens[:60], rows), width, max_tokens=5, ignore_eos=True)
        for request in (plain, plain, embedded, embedded):
            oracle.assert_matches("llama", [plain], engine.generate([request]))


def streamed_logprobs(llm):
    params = sampling_params(llm, use_beam_search=True, best_of=2, n=2, max_tokens=8, logprobs=1, end_id=-1)
    *_, last = llm.generate_async(models.prompt(2), params, streaming=True)
    return [len(output.logprobs) for output in last.outputs]


def health_before_and_after_a_death(llm):
    before = llm._check_health()
    with Swapped(llm._executor.ext, death="gone"):
        return before, llm._check_health()


def assert_serves_over_http(engine, tokens):
    beams = {"prompt": tokens, "max_tokens": 8, "use_beam_search": True, "n": 2}
    wrapped = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": [1, 2]}}}
    bodies = [
        beams | {"no_repeat_ngram_size": 1, "detokenize": False},
        beams | {"response_format": wrapped},
        beams | {"n": 9, "stream": True},
    ]
    statuses, answers = zip(*engine.call(lambda llm: complete(bodies, llm)), strict=True)
    assert statuses == (200, 200, 400), answers
    banned, guided = (json.loads(answer)["choices"] for answer in answers[:2])
    expected = oracle.expected_tokens(
        "llama", Request(tokens, 2, max_tokens=8, length_penalty=1.0), no_repeat_ngram_size=1
    )
    assert [choice["token_ids"] for choice in banned] == expected
    assert all(choice["cumulative_logprob"] < 0 for choice in banned)
    assert {choice["text"].strip() for choice in guided} <= {"1", "2"}


def assert_beams_share_their_prompt(pool, running):
    """In graphs, outside them and beside a prompt."""
    running.call(lambda _: shared_prompt_reference.install())
    engine = pool.get("source", **sharing.SMALL)
    first, late = sharing.FIRST, sharing.LATE
    (answers, passes), counts = engine.call(sharing.with_counts, record_passes, first, late)
    oracle.assert_matches("llama", first + late, answers)
    with_beams = [(prompts, graph) for prompts, widths, _, graph in passes if max(widths, default=1) > 1]
    assert counts["steps.shared_prompt"] == len(with_beams)
    assert {(0, True), (0, False), (1, False)} <= set(with_beams)
    graphs, sizes, diverted = engine.call(graphs_and_layers)
    assert graphs == 2 * sizes and diverted == 2


def graphs_and_layers(llm):
    executor = llm._executor.engine
    runner = executor.model_engine.cuda_graph_runner
    return len(runner.graphs), len(runner.supported_batch_sizes), len(executor.ext.sharing.layers)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_later_interfaces_on_one_rank(altered, layout):
    pool = altered(lambda folder: later.reshaped(folder, LAYOUTS[layout]))
    engine = pool.get("source", **CHUNKED, **GRAPHS)
    assert_has_every_feature(engine)
    assert_applied_once(engine)
    assert_repeats_are_right(engine)
    assert engine.call(streamed_logprobs) == [8, 8]

    tokens = models.prompt(1, 40)
    rows = models.model("llama").get_input_embeddings().weight.detach()[tokens]
    scored = Request(tokens, max_tokens=1, return_context_logits=True)
    engine.generate([scored])
    shaped, refused, embedded, again = engine.generate(
        [
            Request([1, 2], 3, logits_processor=note_the_shape),
            Request([1], max_tokens=77),
            Request({"prompt_embeds": rows}, 2),
            scored,
        ]
    )
    assert f"shape [3, 1, {models.VOCAB_SIZE}]" in shaped.error
    assert "the sampler refuses 77" in refused.error
    assert again.cached_tokens == 0  # its salt has kept it from the cache
    noted = ("charges", "promotions", "steady_passes", "released", "max_num_sequences", "estimated_width")
    seen = engine.call(lambda llm: {name: seen_by(llm).get(name) for name in noted})
    assert seen["charges"] == 1  # upstream's refusal, and not our processor's failure
    assert seen["promotions"] and seen["max_num_sequences"] == 4
    if layout == "1.4":
        assert "upstream has the embeddings" in embedded.error
        assert seen["steady_passes"] and seen["released"]
        assert engine.call(lambda llm: llm._executor.engine.model_engine.forward("packed")) == "encoded"
        assert seen["estimated_width"] == 1  # the engine's batch size counts the beams already
        assert engine.call(health_before_and_after_a_death) == (True, False)
        mixed = mixed_prompt(tokens[:30], rows[30:])
        read_ahead = engine.call(lambda llm: llm.preprocess(mixed))
        plain = Request(tokens, 2)
        oracle.assert_matches("llama", [plain], engine.generate([Request(read_ahead, 2)]))
    else:
        assert embedded.tokens == oracle.expected_tokens("llama", Request(tokens, 2))

    assert_serves_over_http(engine, tokens)
    assert_beams_share_their_prompt(pool, engine)


def changed_by_install_and_left_by_uninstall(llm):
    """Among the names of upstream's loaded modules, and the members of their classes."""
    importlib.import_module("tensorrt_llm.serve.openai_server")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("tensorrt_llm.")]
    classes = {each for module in modules for each in vars(module).values() if issubclass(type(each), type)}
    before = {owner: dict(vars(owner)) for owner in (*modules, *classes)}

    def changed():
        return {
            name
            for owner, members in before.items()
            for name, value in vars(owner).items()
            if value is not members.get(name, None if owner in classes else value)  # modules gain submodules
        }

    tensorrt_llm_ext.install()
    installed = changed()
    tensorrt_llm_ext.uninstall()
    return installed, changed()


def test_uninstall_takes_the_later_forms_off(altered):
    pool = altered(lambda folder: later.reshaped(folder, LAYOUTS["1.4"]))
    plain = {"max_beam_width": 1, "kv_cache_config": {"use_kv_cache_manager_v2": False}}
    engine = pool.get("source", overlay=False, cuda_graph_config=None, **plain)
    installed, left = engine.call(changed_by_install_and_left_by_uninstall)
    targets = (name for form in FORMS[len(earlier.FORMS) :] for name in (*form.wrappings, *form.attributes))
    assert {Site(target).path[-1] for target in targets} <= installed
    assert not left


@pytest.mark.mpi
def test_the_interfaces_of_1_4_on_a_pipeline(altered):
    pool = altered(lambda folder: later.reshaped(folder, LAYOUTS["1.4"]))
    engine = pool.get("source", **CHUNKED, **GRAPHS, **RANKS["pp2"])
    assert_has_every_feature(engine)
    assert_repeats_are_right(engine)


def between_1_2_and_1_3(folder):
    """1.2.0rc2, with three changes of 1.3 and without those that came with them."""
    copy, loop = sources.Copy(folder), sources.EXECUTOR + "py_executor.py"
    copy.graft(SourceTree(NEWER / "tensorrt_llm"), f"{EXECUTOR}._validate_request")
    check = r"^        # Check beam width validation\n(?:.+\n)+"
    copy.replace(sources.EXECUTOR + "executor_request_queue.py", (check, ""))
    copy.replace(
        loop, (r"^( +)self\.model_engine = model_engine\n", r"\g<0>\1self.llm_args = model_engine.llm_args\n")
    )
    field = "    prompt_ignore_length: Optional[int] = None\n"
    copy.replace("sampling_params.py", (r"^    frequency_penalty: .*\n", rf"\g<0>{field}"))
    return copy


def test_a_mixture_of_1_2_and_1_3(monkeypatch, request):
    if not (older := Path(f"{NEWER}-1.2.0rc2")).is_dir():
        pytest.skip(f"needs the source of 1.2.0rc2 in {older}")
    monkeypatch.setenv("TRTLLM_SOURCE", str(older))
    pool = request.getfixturevalue("altered")(between_1_2_and_1_3)
    assert_has_every_feature(pool.get("source", **CHUNKED, **GRAPHS))
