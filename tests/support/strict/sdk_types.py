"""Checks a request against an SDK's own TypedDicts. Unlike the SDK, it allows no unknown key."""

import collections.abc
import types
import typing
from functools import cache

import typing_extensions as te


class Rejected(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def require(condition, message, status=400):
    if not condition:
        raise Rejected(message, status)


@cache
def _fields(kind):
    return te.get_type_hints(kind, include_extras=True)


def check(value, kind, path="body"):
    origin, arguments = te.get_origin(kind), te.get_args(kind)
    if origin in (te.Required, te.NotRequired, te.Annotated):
        check(value, arguments[0], path)
    elif isinstance(kind, te.TypeAliasType):
        check(value, kind.__value__, path)
    elif origin in (typing.Union, types.UnionType):
        _check_any(value, arguments, path)
    elif origin in (typing.Literal, te.Literal):
        require(value in arguments, f"{path}: {value!r} is none of {arguments}")
    elif te.is_typeddict(kind):
        _check_object(value, _fields(kind), path)
    elif origin is dict:
        require(isinstance(value, dict), f"{path}: expected an object")
    elif origin and (origin is list or issubclass(origin, collections.abc.Iterable)):
        require(isinstance(value, list), f"{path}: expected an array")
        for index, item in enumerate(value):
            check(item, arguments[0], f"{path}[{index}]")
    elif kind is not object:
        takes = (int, float) if kind is float else kind
        require(isinstance(takes, type | tuple) and isinstance(value, takes), f"{path}: not {kind}")


def _check_object(value, fields, path):
    require(isinstance(value, dict), f"{path}: expected an object")
    for name, kind in fields.items():
        if name in value:
            check(value[name], kind, f"{path}.{name}")
        else:
            require(te.get_origin(kind) is not te.Required, f"{path}.{name}: required")
    for name in value:
        require(name in fields, f"{path}.{name}: extra inputs are not permitted")


def _check_any(value, kinds, path):
    problems = []
    for kind in kinds:
        try:
            return check(value, kind, path)
        except Rejected as problem:
            problems.append(str(problem))
    telling = [each for each in problems if "is none of" not in each] or problems
    raise Rejected(max(telling, key=lambda problem: len(problem.partition(":")[0])))
