from unittest import mock


def __getattr__(name: str) -> object:
    return getattr(mock.MagicMock(), name)
