"""`python -m tensorrt_llm_ext generate`, and what all commands share."""

import io
import json
import pickle
import re
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tensorrt_llm_ext import cli
from tests.harness import models, oracle
from tests.harness.requests import Request


@pytest.fixture
def run(capsys):
    def run(*arguments):
        model = models.path("llama")
        capsys.readouterr()
        try:
            status = cli.main(["generate", "--model", model, *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def beams(run):
    def beams(*arguments, field="text"):
        status, out, err = run("--json", *arguments)
        assert status == 0, err
        return [output[field] for output in json.loads(out)["outputs"]]

    return beams


@pytest.fixture
def refusal(run):
    def refusal(*arguments):
        status, out, err = run(*arguments)
        assert status != 0 and not out and len(err.splitlines()) == 1, err
        return err

    return refusal


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=240)


def test_a_missing_grammars_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert "[grammars]" in refusal("--regex", "a+", "text")


def test_it_prints_the_beams_with_their_scores():
    command = ["generate", "--model", models.path("llama"), "--beams", "2", "--max-tokens", "6", "The quick"]
    done = python("-m", "tensorrt_llm_ext", *command)
    assert (done.returncode, done.stderr) == (0, "")
    prompt, *lines = done.stdout.rstrip("\n").split("\n")
    assert prompt == '"The quick"'
    for line, right in zip(
        lines, oracle.expected("llama", Request("The quick", 2, max_tokens=6)), strict=True
    ):
        _, score, reason, text = line.split(maxsplit=3)
        assert float(score) == pytest.approx(right.cumulative_logprob, abs=1e-2)
        assert (reason, json.loads(text)) == ("length", models.tokenizer("llama").decode(right.token_ids))


def test_text_is_continued_as_it_is_unless_it_is_a_chat(beams):
    assert beams("Hi", field="token_ids") == oracle.expected_tokens("llama", Request("Hi"))
    chat = oracle.expected_tokens("llama", Request("user: Hi\nassistant:"))
    assert beams("--chat", "Hi", field="token_ids") == chat


def test_each_prompt_gets_a_line_of_json(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("piped"))
    _, out, _ = run("--json", "one", "--max-tokens", 2, "-", "three")
    assert [json.loads(line)["prompt"] for line in out.splitlines()] == ["one", "piped", "three"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "./no/such/model", "a"], "'./no/such/model'"),
        (["--beam", "2", "a"], "--beam"),
        (["--beams", "0", "a"], "--beams"),
        (["--device", "tpu", "a"], "device"),
        ([], "give a text"),
        ([""], "empty"),
        (["--max-seq-len", "2", "a long text"], "max_seq_len 2"),
        (["--regex", "(", "a"], "egex"),
        (["--regex", "a", "--choices", "f", "a"], "not allowed with"),
        (["--choices", "missing.txt", "a"], "missing.txt"),
    ],
)
def test_a_mistake_gets_one_line(refusal, arguments, cause):
    assert cause in refusal(*arguments)


def test_a_broken_checkpoint_gets_one_line(refusal, tmp_path):
    assert "config.json" in refusal("--model", tmp_path, "a")
    models.model("llama").config.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("cut short")
    assert str(tmp_path) in refusal("--model", tmp_path, "a")


def test_a_missing_extra_gets_one_line_and_help_needs_none():
    script = (
        "import sys; sys.modules['torch'] = None; from tensorrt_llm_ext.cli import main; sys.exit(main())"
    )
    assert "generate" in python("-c", script, "--help").stdout
    done = python("-c", script, "generate", "--model", "m", "a")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
    assert "pip install -e '/" in done.stderr and "[embedded]'" in done.stderr


def test_a_command_can_take_the_rest_of_the_arguments(monkeypatch):
    seen = []
    command = types.SimpleNamespace(
        TAKES_REST=True,
        add_arguments=lambda parser: parser.add_argument("--mine"),
        run=lambda args: seen.extend([args.mine, *args.rest]) or 7,
    )
    monkeypatch.setattr(cli, "_COMMANDS", {"other": command})
    assert cli.main(["other", "model", "--min", "1", "--mine", "2", "--flag"]) == 7
    assert seen == ["2", "model", "--min", "1", "--flag"]


def test_regex(beams):
    texts = beams("--regex", r"\d{3}", "--beams", 3, "a")
    assert len(set(texts)) == 3 and all(re.fullmatch(r"\d{3}", text) for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_schema_as_people_save_it(beams, tmp_path, encoding):
    path = tmp_path / "schema.json"
    path.write_bytes('\r\n{\r\n\r\n  "enum": ["oui", "été"]\r\n}\r\n'.encode(encoding))
    assert {json.loads(text) for text in beams("--json-schema", path, "--beams", 4, "a")} == {"oui", "été"}


@pytest.mark.parametrize(
    "content",
    ["red\ncafé au lait", "\ufeffred\r\n\r\n café au lait \r\n\t\r\nred\r\n", "red\rcafé au lait\r"],
)
def test_choices_as_people_save_them(beams, tmp_path, content):
    path = tmp_path / "choices.txt"
    path.write_bytes(content.encode())
    assert sorted(beams("--choices", path, "--beams", 4, "a")) == ["café au lait", "red"]


@pytest.mark.parametrize(
    ("flag", "content", "cause"),
    [
        ("--choices", b"\r\n \r\n", "no choices"),
        ("--choices", "café".encode("cp1252"), "save it as UTF-8"),
        ("--choices", "red".encode("utf-16-le"), "save it as UTF-8"),
        ("--json-schema", b'{\n"type": }', "line 2"),
        ("--json-schema", b"[1]", "must hold an object"),
    ],
)
def test_a_bad_file_is_named(refusal, tmp_path, flag, content, cause):
    (path := tmp_path / "input").write_bytes(content)
    message = refusal(flag, path, "a")
    assert str(path) in message and cause in message


def test_embedding_parts_stand_where_they_are_marked(beams, tmp_path):
    encode, table = (
        models.tokenizer("llama").encode,
        models.model("llama").get_input_embeddings().weight.detach(),
    )
    np.save(first := tmp_path / "first.npy", table[[7, 8]].numpy()[None])
    save_file({"speech": table[[9]], "other": table[[1]]}, second := tmp_path / "second.safetensors")
    save_file({"only": table[[9]]}, third := tmp_path / "third.safetensors")
    for arguments, ids in (
        (
            ["--embeds", first, "--embeds", f"{second}:speech", "a<embeds>b<embeds>"],
            [*encode("a"), 7, 8, *encode("b"), 9],
        ),
        (["--embeds", first, "b"], [7, 8, *encode("b")]),
        (["--embeds", third], [9]),
    ):
        expected = oracle.expected_tokens("llama", Request(ids, 2, max_tokens=5))
        assert beams("--beams", 2, "--max-tokens", 5, *arguments, field="token_ids") == expected


def test_bad_embedding_files_are_refused_and_no_pickle_is_read(refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.zeros(1, 64), "rows.pt")
    np.save("objects.npy", np.array([{}], dtype=object))
    np.save("narrow.npy", np.zeros((1, 3)))
    for name in ("pickle.npy", "pickle.safetensors"):
        (tmp_path / name).write_bytes(pickle.dumps(np.zeros((1, 64))))
    save_file({"a": torch.zeros(1, 64), "b": torch.zeros(1, 64)}, "two.safetensors")
    for name, cause in {
        "rows.pt": "pickle",
        "objects.npy": "not a .npy array of numbers",
        "pickle.npy": "not a .npy array of numbers",
        "pickle.safetensors": "not a safetensors file",
        "two.safetensors": "two.safetensors:NAME",
        "narrow.npy": "hidden size 3, but the model's hidden size is 64",
    }.items():
        assert cause in refusal("--embeds", name, "a")
    assert "2 <embeds> for 1" in refusal("--embeds", "narrow.npy", "<embeds><embeds>")
