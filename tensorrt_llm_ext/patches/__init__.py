"""A folder for each feature and a file for each small fix, named after the patch.

Each holds a record named `PATCH`, the handlers that it sets on the seams' hooks, and its case for `verify`.
A single file, or a folder's `__init__.py`, loads neither torch nor `tensorrt_llm`, so that the record can be
read without them. A folder's other modules are imported when the patch is applied.
"""
