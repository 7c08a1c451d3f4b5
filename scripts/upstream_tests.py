"""Runs TensorRT-LLM's own sampler tests where they lie, and fails on any that only the overlay breaks.

    python scripts/upstream_tests.py [FILE ...] [-k EXPRESSION]

The tests are those of $TRTLLM_SOURCE. What fails with the overlay runs again without it. What passes there
needs a line in waives.txt whose reason starts with a patch's name, and must pass with that patch disabled.
Unless $LLM_MODELS_ROOT is set, a tiny random Llama takes TinyLlama's place.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.harness import hosts, in_upstreams_tests, models, processes, waives

FOLDER = f"{waives.UPSTREAMS}_torch/sampler"
FINE = ("passed", "skipped")


class Runner:
    def __init__(self, files, expression, scratch):
        self._root, self._scratch = hosts.source_root().resolve() / "tests", scratch
        self._arguments = [*(f"{FOLDER}/{file}" for file in files or [""]), "-k", expression]
        (model := scratch / "llama-models-v2/TinyLlama-1.1B-Chat-v1.0").parent.mkdir()
        model.symlink_to(models.path("llama"))

    def __call__(self, only=None, overlay=True, disable=()):
        """Each test's outcome. A file that can't be imported counts as a test."""
        if only is not None and not only:
            return {}
        (outcomes := self._scratch / "outcomes").write_text("")
        (chosen := self._scratch / "only").write_text(json.dumps(only))
        settings = {"overlay": overlay, "outcomes": str(outcomes), "only": only and str(chosen)}
        argv = [sys.executable, "-m", "pytest", "-q", "--tb=native", "--no-summary", "--timeout=600"]
        argv += ["-p", in_upstreams_tests.__name__, "-p", "no:cacheprovider", "-p", "no:warnings"]
        argv += ["-c", os.devnull, "--rootdir", ".", "--noconftest", "--continue-on-collection-errors"]
        host = "wheel" if hosts.present(["wheel"]) else "source"
        command, env = processes.launch_line(host, [*argv, *self._arguments], spawns=True)
        env = {"LLM_MODELS_ROOT": str(self._scratch), "TLLM_WORKER_USE_SINGLE_PROCESS": "1", **env}
        env |= {in_upstreams_tests.SETTINGS: json.dumps(settings), "TLLM_EXT_DISABLE": ",".join(disable)}
        env |= {"PYTHONDONTWRITEBYTECODE": "1", "TLLM_EXT_STRICT": "1", "HF_HUB_OFFLINE": "1"}
        print(
            f"\n{'With' if overlay else 'Without'} the overlay",
            *(f"less {name}" for name in disable),
            flush=True,
        )
        subprocess.run(command, env=env, cwd=self._root, stdin=subprocess.DEVNULL)
        lines = map(json.loads, outcomes.read_text().splitlines())
        if not (found := {test: outcome for line in lines for test, outcome in line.items()}):
            sys.exit("No test was found.")
        errors = Counter((_function(test), error) for test, (_, error) in found.items() if error)
        for (function, error), count in errors.items():
            print(f"  {function} ({count}): {error:.200}", flush=True)
        return {test: outcome for test, (outcome, _) in found.items()}


def _function(test):
    return test.partition("[")[0].removeprefix(f"{FOLDER}/")


def compare(run, meant):
    """Each test's verdict, given the waives of upstream's tests. Those in capitals are faults."""
    verdicts = run()
    failed = [test for test, outcome in verdicts.items() if outcome not in FINE]
    for test in (test for test, outcome in verdicts.items() if outcome == "passed"):
        if any(waive.matches(test) for waive in meant):
            verdicts[test] = "WAIVED BUT PASSES"
    alone, by_patches = run(failed, overlay=False), defaultdict(list)
    for test in failed:
        if alone.get(test) in ("failed", "skipped"):
            verdicts[test] = "does not pass without the overlay either"
        elif alone.get(test) != "passed":
            verdicts[test] = "NOT REACHED WITHOUT THE OVERLAY"
        elif patches := sorted({waive.reason.partition(":")[0] for waive in meant if waive.matches(test)}):
            by_patches[tuple(patches)].append(test)
        else:
            verdicts[test] = "BROKEN BY THE OVERLAY"
    for patches, tests in by_patches.items():
        without = run(tests, disable=patches)
        for test in tests:
            is_the_cause = without.get(test) == "passed"
            verdicts[test] = (
                f"waived for {', '.join(patches)}" if is_the_cause else "WAIVED FOR ANOTHER CAUSE"
            )
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", metavar="FILE", help=f"in tests/{FOLDER}; by default, all")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="as pytest's")
    arguments = parser.parse_args()
    if not (folder := hosts.source_root() / "tests" / FOLDER).is_dir():
        sys.exit(f"{folder} is missing. Set TRTLLM_SOURCE to a checkout of TensorRT-LLM with its tests.")
    meant = [waive for waive in waives.read(hosts.ROOT) if waive.is_upstreams]
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = compare(Runner(arguments.files, arguments.k, Path(scratch)), meant)
    print()
    for (function, verdict), count in Counter((_function(t), v) for t, v in verdicts.items()).items():
        if verdict not in FINE:
            print(f"{function} ({count}): {verdict}")
    print(", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts.values()).items()))
    return any(map(str.isupper, verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
