"""The one door to TensorRT-LLM. No other code of the overlay names its modules, classes or functions.

- Where we step in: `workers`, `startup`, `submit`, `schedule`, `forward`, `sample`, `respond`, `serve`,
  `lifetime`, `attempt`, `attention`, `pools` and `prompt_logprobs`. Each wraps upstream's functions once, and
  offers hooks. `earlier` and `later` make other versions look like the one that these know.
- What a patch sees: the Protocols in `engine` and `api`, our `state` on those objects, the classes in
  `names`, the interfaces that differ by version in `shapes`, and the helpers in the other modules.

Only `sampler` loads `tensorrt_llm` when it is imported, and only the Protocols load torch.
"""
