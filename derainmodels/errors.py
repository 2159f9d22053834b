"""The package's exception, and helpers that phrase other errors as one line."""

from collections.abc import Iterator
from contextlib import contextmanager


class DerainError(ValueError):
    """An invalid file, model or argument. The command prints it as one line."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that installs the optional part `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        raise DerainError(
            f"{error.name} is missing; in a clone of derainops, run: {command}"
        ) from error


def summarize_error(error: BaseException, max_length: int = 300) -> str:
    """Another library's exception as one line."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return text if len(text) <= max_length else f"{text[:max_length]}..."
