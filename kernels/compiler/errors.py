"""The exception that makes a caller fall back to a slower back end."""


class UnsupportedError(Exception):
    """A back end cannot reproduce PyTorch's results for a function."""


def require_supported(condition: object, reason: str = "unsupported arguments") -> None:
    """Raise `UnsupportedError(reason)` unless `condition` is true."""
    if not condition:
        raise UnsupportedError(reason)
