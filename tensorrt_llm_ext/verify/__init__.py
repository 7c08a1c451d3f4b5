"""The `verify` command: a short case for each patch, on the installed TensorRT-LLM.

The cases and `transformers` run in the command's process. TensorRT-LLM, which may hang or crash, runs in a
child process, and only `in_engine` is executed there.
"""
