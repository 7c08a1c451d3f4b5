"""The ring's messages under real mpirun. Needs neither TensorRT-LLM nor its source."""

import pickle

import pytest

from tensorrt_llm_ext.beams import news
from tests.harness.processes import run_python

pytestmark = pytest.mark.mpi


@pytest.fixture(scope="module", params=[2, 4])
def seen(request, tmp_path_factory):
    """What each rank saw; the last one sampled."""
    file = tmp_path_factory.mktemp("ring") / "seen"
    # The stand-in's launcher has the MPI settings; the program never imports tensorrt_llm.
    arguments = ["-m", "mpi4py", "-m", "tests.integration.parallel.ring", str(file)]
    code, output = run_python("source", arguments, ranks=request.param)
    assert code == 0, output
    return pickle.loads(file.read_bytes())


def test_every_rank_ends_each_step_with_the_same_tables_and_finished_requests(seen):
    *followers, sampler = (rank["beams"] for rank in seen)
    assert len({str(table) for table, _ in sampler["steps"]}) > 60
    assert all(sampler["steps"][-1][1])
    for follower in followers:
        assert follower["steps"] == sampler["steps"]
        assert follower["outputs"] == sampler["outputs"]


def test_a_message_grows_with_batch_and_width_but_not_with_length(seen):
    for (batch, width), sizes in seen[0]["beams"]["sizes"].items():
        assert len(sizes) == 1
        assert max(sizes) <= 300 + 4 * news.FIELDS * batch * width


@pytest.mark.parametrize(
    ("case", "flags"), [("plain", (False, False)), ("greedy", (True, False)), ("host_stop", (False, True))]
)
def test_the_layout_flags_reach_every_rank(seen, case, flags):
    assert {rank[case]["flags"] for rank in seen} == {flags}


def test_a_step_without_flags_sends_nothing_more(seen):
    assert seen[0]["plain"]["host"] == {"new_tokens"}


def test_deferred_histories_are_built_once_and_travel_with_their_table(seen):
    for rank in seen:
        assert rank["builders"]["histories"] == [None, "a history"]
        assert rank["builders"]["table"] == seen[-1]["builders"]["table"]
    assert seen[0]["plain"]["table"] != seen[-1]["plain"]["table"]
