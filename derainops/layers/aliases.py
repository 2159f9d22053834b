"""Accepts the argument names of the modules that the layers replace."""

import functools
from collections.abc import Callable
from typing import Any, cast


def accept_keyword_aliases[F: Callable[..., Any]](**aliases: str) -> Callable[[F], F]:
    """Each keyword is an alias for the parameter that its value names."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            for alias, name in aliases.items():
                if alias in kwargs:
                    if name in kwargs:
                        raise TypeError(f"{alias} is an alias of {name}; pass only one of them")
                    kwargs[name] = kwargs.pop(alias)
            return function(*args, **kwargs)

        return cast(F, wrapper)

    return decorate
