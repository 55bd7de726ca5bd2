"""Released names that have since been changed."""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast


def renamed[Target: Callable[..., Any]](**names: str | None) -> Callable[[Target], Target]:
    """Keep `old="new"` working as a keyword, and as a record's attribute. None ignores it."""

    def translating(function: Target) -> Target:
        @functools.wraps(function)
        def call(*arguments: object, **keywords: object) -> object:
            for old in names.keys() & keywords.keys():
                value = keywords.pop(old)
                keywords |= {new: value} if (new := names[old]) else {}
            return function(*arguments, **keywords)

        return cast(Target, call)

    def decorate(target: Target) -> Target:
        if not isinstance(target, type):
            return translating(target)
        for old, new in names.items():
            setattr(target, old, property(operator.attrgetter(str(new))))
        for method in ("__new__", "_replace") if issubclass(target, tuple) else ("__init__",):
            setattr(target, method, translating(getattr(target, method)))
        return target

    return decorate
