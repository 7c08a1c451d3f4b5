import pytest

from tensorrt_llm_ext.patches.record import State
from tensorrt_llm_ext.patches.single_step_greedy import probe
from tensorrt_llm_ext.seams.source import SourceTree
from tests.harness import hosts


@pytest.mark.parametrize("file", ["sampler.py", "sampler/sampler.py"])
@pytest.mark.parametrize(
    ("on_host", "on_state", "state"),
    [
        ("other", "other", State.NOT_NEEDED),
        ("other", "single_step_greedy", None),
        ("other", "use_host_stop_criteria", None),
        ("single_step_greedy", "other", State.ALREADY_UPSTREAM),
    ],
)
def test_the_probe_goes_by_where_the_flag_is(tmp_path, file, on_host, on_state, state):
    path = tmp_path / "_torch/pyexecutor" / file
    path.parent.mkdir(parents=True)
    path.write_text(
        f"class SampleStateTensorsHostTorch:\n {on_host}: bool\nclass SampleStateTorch:\n {on_state}: bool\n"
    )
    finding = probe(SourceTree(tmp_path))
    assert (finding and finding.state) == state


@pytest.mark.skipif(not hosts.present(["source"]), reason="needs TensorRT-LLM's source")
def test_1_3_0rc3_does_not_need_it():
    assert probe(SourceTree(hosts.source_root() / "tensorrt_llm")).state is State.NOT_NEEDED
