from unittest import mock

# Later releases of xgrammar test values against these.
Tensor = dtype = device = type("Unused", (), {})


def __getattr__(name: str) -> object:
    return getattr(mock.MagicMock(), name)
