"""A test-only replacement of TensorRT-LLM's compiled layer, so that its Python runs unedited.

See docs/stand-in.md. Importing this package changes nothing; `activate` does.
"""


def activate():
    """Makes `import tensorrt_llm` load upstream's source over the stand-in. Cheap and idempotent."""
    from . import importer

    importer.install()
