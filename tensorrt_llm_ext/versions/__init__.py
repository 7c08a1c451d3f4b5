"""Everything that differs between versions of TensorRT-LLM, told apart by shape and never by number."""
