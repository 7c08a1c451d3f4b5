import pytest
import transformers
from tensorrt_llm.decoding.processors.compiler import Spec, compiler_for


def test_a_bad_pattern_is_refused_and_a_good_one_is_kept(model_dir):
    compiler = compiler_for(transformers.AutoTokenizer.from_pretrained(model_dir))
    with pytest.raises(ValueError, match="does not compile"):
        compiler.program(Spec("regex", "(unclosed"))
    assert compiler.program(Spec("regex", "[a-c]+")) is compiler.program(Spec("regex", "[a-c]+"))
