"""The start-up check, on kinds of `LLM` that only later versions have."""

from types import SimpleNamespace

import pytest

from tensorrt_llm_ext.patches.self_check.start import build_and_check
from tensorrt_llm_ext.seams.attempt import UNSEEN_IDS


@pytest.mark.parametrize(("is_attached", "encode_only"), [(True, None), (False, True)])
def test_an_llm_without_a_loop_of_its_own_is_built_once_and_not_checked(is_attached, encode_only):
    args = SimpleNamespace(backend="pytorch", orchestrator_type=None, encode_only=encode_only)
    builds = []
    build_and_check(SimpleNamespace(args=args, _is_attached_frontend=is_attached), lambda: builds.append(1))
    assert builds == [1]


def test_the_checks_ids_belong_to_the_first_frontend():
    assert UNSEEN_IDS[-1] >> 48 == 0
