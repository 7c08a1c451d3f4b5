"""What a server reads: names and arguments, catalogue files, and encoded embeddings."""

import base64
import io
import pickle
import re
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

from tensorrt_llm_ext import processors
from tensorrt_llm_ext.cli import main
from tensorrt_llm_ext.cli.catalogues import read_catalogue
from tensorrt_llm_ext.processors import Bias, Choice, StateMachine, register, registry
from tensorrt_llm_ext.processors.rule import Recipe
from tensorrt_llm_ext.prompts import encoded


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def decode(data):
    return encoded.decode_all([base64.encodebytes(data).decode()], "rows")[0]


def test_every_built_in_that_takes_no_code_has_its_name():
    kinds = {name for name, kind in vars(processors).items() if Recipe in getattr(kind, "__mro__", ())}
    assert kinds - registry.signatures().keys() == {"FromTransformers"}


def test_token_ids_may_be_the_keys_of_json_objects():
    assert pickle.dumps(registry.make("Bias", {"biases": {"5": 2}})) == pickle.dumps(Bias({5: 2}))
    made = registry.make("StateMachine", {"transitions": {"0": {"5": 1}, "1": {"6": 0}}, "accept": [1]})
    assert made._automaton.digest == StateMachine({0: {5: 1}, 1: {6: 0}}, accept=[1])._automaton.digest


@pytest.mark.parametrize(
    ("name", "processor", "cause"),
    [("Ban", Bias, "already"), ("", Bias, "not empty"), ("five", 5, "must be a Processor")],
)
def test_a_bad_registration_is_refused(name, processor, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        register(name, processor)


def test_a_change_pays_for_its_own_merging():
    with mock.patch.dict(registry._named):
        register("shop", Choice([[1], [2], [3]]), changeable=True)
        changed = registry.change("shop", [[4]], [[1]], None).catalogue
    assert len(changed.layers) == 1 and [[id] in changed for id in range(1, 5)] == [False, True, True, True]


def test_a_removed_item_is_not_the_highest():
    assert Choice([[1, 2], [3, 900]]).without([[3, 900]]).catalogue.highest_id() == 2


@pytest.mark.parametrize(
    ("source", "data", "items"),
    [
        ("a.txt", b"\xef\xbb\xbfred, hat\r\n\r\nfox \r\n", ["red, hat", "fox"]),
        ("a.csv:title", b'\xef\xbb\xbftitle,id\r\n"red, hat",1\r\n,2\r\nfox,3', ["red, hat", "fox"]),
        ("a.csv:title", b"id;title\n1;red, hat\n2\n", ["red, hat"]),
        ("a.tsv:title", b"id\ttitle\n1\tred, hat\n", ["red, hat"]),
        ("a.txt", "\ufeffCafé\r\n\ufeff日本 🎩".encode(), ["Café", "日本 🎩"]),
        ("a.csv:title", b'\nid, title \n1, "red, ""tall"" hat",\n\n2,fox\n', ['red, "tall" hat', "fox"]),
        ("a.csv:title", b"price, in euros;title\n1,5;fox\n", ["fox"]),
        ("a.csv:title", b"id\ttitle\n1\tred, hat\n", ["red, hat"]),
        ("a.csv:title", b"title,text\nfox," + b"x" * 200_000, ["fox"]),
        ("a.tsv:title", b'id\ttitle\n1\t"Weird" hat\n2\t"fox\n', ['"Weird" hat', '"fox']),
        ("a.tsv:title", b'id\ttitle\n1\t"12"" pizza"\n', ['12" pizza']),
        ("a.json:title", b'{"title": "fox"}\n{"title": null}\n{"title": "hat"}', ["fox", "hat"]),
        ("a.csv:title", b'title\n"fox\nhat\n', "not a sound table"),
        ("a.csv:title", b"", r"columns \[\]"),
        ("a.json", b'["fox",\n]', "not JSON: .* line"),
        ("a.json", b'["fox", [1, 2]]', ["fox", [1, 2]]),
        ("a.jsonl:ids", b'{"ids": [1, 2]}\n\n{"ids": [3]}\n', [[1, 2], [3]]),
        ("a.npy", npy(np.array([[1, 2], [3, 4]])), [[1, 2], [3, 4]]),
        ("a.csv", b"title\nfox\n", r"\['title'\]: choose one"),
        ("a.csv:title", b"title\nred, hat\n", "Item 1 .* more cells"),
        ("a.txt:title", b"fox", "no field"),
        ("a.txt", "fox".encode("utf-16"), "save it as UTF-8"),
        ("a.jsonl", b'"fox"\nfox', "Line 2 .* not JSON"),
        ("a.jsonl", b'{"title": "fox"}', r"\['title'\]: name one"),
        ("a.json", b"[" * 100_000, "not JSON"),
        ("a.jsonl", b"[" * 100_000, "Line 1 .* not JSON"),
        ("a.json", b'{"fox": 1}', "a list of items"),
        ("a.json", b"[]", "no items"),
        ("a.npy", npy(np.array([[1, -1]])), "Item 1 .* token ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_catalogue_files(tmp_path, source, data, items):
    (tmp_path / source.partition(":")[0]).write_bytes(data)
    if isinstance(items, list):
        assert read_catalogue(f"{tmp_path}/{source}") == items
    else:
        with pytest.raises(ValueError, match=items):
            read_catalogue(f"{tmp_path}/{source}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--catalogue", "items.txt"], "NAME=FILE"),
        (["--catalogue", "items=missing.txt"], "missing.txt"),
        (["--processors", "missing.py"], "a module's name"),
    ],
)
def test_a_bad_flag_ends_the_server_before_its_model_loads(capsys, flags, cause):
    assert main(["serve", "model", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_embeddings_keep_their_values_and_dtype():
    rows = torch.randn(3, 4).bfloat16()
    for name in ("a" * length for length in range(1, 256, 8)):  # one of these starts as a pickle does
        assert decode(safetensors.torch.save({name: rows})).equal(rows)
    assert (decode(npy(rows.float().numpy()[None])) == rows.float().numpy()).all()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps([1.0]), "is a pickle"),
        (npy(np.array([None]), allow_pickle=True), "pickle"),
        (npy(np.ones((3, 4)))[:-1], "no sound .npy"),
        (safetensors.torch.save({"a": torch.ones(1)})[:-1], "no sound safetensors"),
        (safetensors.torch.save({"a": torch.ones(1), "b": torch.ones(1)}), "holds 2"),
        (b"1.0, 2.0", "neither"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_embeddings_are_refused_by_name(data, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        decode(data)


def test_the_size_is_checked_before_anything_is_decoded():
    with mock.patch.object(encoded, "MAX_BYTES", 11), pytest.raises(ValueError, match=r"12 bytes.* is 11"):
        encoded.decode_all(["!" * 8] * 2, "rows")
    with pytest.raises(ValueError, match="not base64"):
        encoded.decode_all(["!" * 8] * 2, "rows")
