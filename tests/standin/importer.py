"""Finds upstream's source, and puts the stand-in in place just before that source first runs."""

import gc
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import spec_from_file_location

from . import launch

#: At Python's own thresholds, walking torch's objects again and again is a large part of a test's time.
RARE_COLLECTIONS = (100_000, 20, 20)


def install():
    if _Finder in sys.meta_path:
        return
    for name, value in launch.SETTINGS.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(*RARE_COLLECTIONS)
    # Ahead of the path, where a wheel may be, but behind import hooks that others have installed.
    names = [getattr(finder, "__name__", "") for finder in sys.meta_path]
    sys.meta_path.insert(names.index("PathFinder"), _Finder)


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "tensorrt_llm" or (root := launch.source_root()) is None:
            return None
        file = str(root / name / "__init__.py")
        return spec_from_file_location(name, file, loader=_Loader(name, file))


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        # The import makes millions of lasting objects. Walking them again in each collection is a
        # large part of its time, and of the time that an engine takes to start.
        collecting = gc.isenabled()
        gc.disable()
        try:
            from . import assembly

            with assembly.around_import(module):
                super().exec_module(module)
        finally:
            gc.freeze()
            if collecting:
                gc.enable()
