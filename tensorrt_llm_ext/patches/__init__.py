"""One file per patch: its record, named `PATCH`, and a few thin wrappers round upstream's functions.

A patch file imports neither torch nor `tensorrt_llm`, so that its record can be read without them.
"""
