"""The table of `SamplingParams` fields in the docs is complete."""

import dataclasses
import re

from tests.harness import sampling_params, tree
from tests.harness.hosts import ROOT


def public_fields(llm):
    return {
        field.name for field in dataclasses.fields(sampling_params(llm)) if not field.name.startswith("_")
    }


def test_every_field_has_one_row(host, engines):
    table = (ROOT / "docs/beam-search.md").read_text().partition("## Every field")[2]
    first_cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    documented = [name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)]
    for name in ("logprobs_mode", "prompt_ignore_length"):
        if not tree.has(host, f"{tree.PARAMS}.{name}"):
            documented.remove(name)
    assert sorted(documented) == sorted(engines.get(host).call(public_fields))
