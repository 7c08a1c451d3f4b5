"""The two ways in which the stand-in fails."""


class IllegalAccess(RuntimeError):
    """The native layer would read or write out of bounds here, most likely without an error."""


def check(condition, message):
    """A check that the native layer makes too."""
    if not condition:
        raise RuntimeError(f"[TensorRT-LLM][ERROR] Assertion failed: {message}")


def in_bounds(condition, message):
    """A check that the native layer leaves out."""
    if not condition:
        raise IllegalAccess(f"Illegal memory access: {message}")
