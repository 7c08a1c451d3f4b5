"""A pytest plugin: orders and deals out the tests so that they share engines, which are slow to start."""

import re

import pytest

#: These start processes of their own and take long. Begun last, they would leave one worker idle.
_LONG = (
    "test_fork",
    "test_verify",
    "test_versions",
    "test_other_versions",
    "test_earlier_versions",
    "test_stage_upstream",
    "test_packaging",
)


def _layout(node_id):
    found = re.search(r"[\[-](tp2pp2|tp2|pp2)[\]-]", node_id)
    return found[1] if found else ""


def pytest_collection_modifyitems(items):
    """Ranks run one engine at a time, so tests of one layout follow one another."""
    items.sort(key=lambda item: (item.path.stem not in _LONG, not _layout(item.nodeid), _layout(item.nodeid)))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByLayoutOrFile(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            file = nodeid.partition("::")[0]
            return file if file.removesuffix(".py").endswith(_LONG) else _layout(nodeid) or file

    config.option.loadscopereorder = False
    return ByLayoutOrFile(config, log)
