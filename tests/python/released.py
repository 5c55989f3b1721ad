"""What the programs and the package offer today, as lines of facts to compare with tests/compatibility/*.txt."""

import dataclasses
import inspect
import re
import typing

import gpurdma

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
KEYED_BY_WHAT_WAS_MEASURED = ("calibrate.costs", "calibrate.not_measured")
MADE_BY_USERS = "Client Daemon Fields Group Message Pages Pieces Signal".split()
PROTOCOLS = "__await__ __enter__ __exit__ __getitem__".split()


def json_facts(path, value):
    """A null is no fact, so a key that may be null must be seen with a value."""
    if value is not None:
        yield f"{path} {JSON_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from json_facts(f"{path}.{'*' if path in KEYED_BY_WHAT_WAS_MEASURED else key}", member)
    if isinstance(value, list):
        for member in value:
            yield from json_facts(f"{path}[]", member)


def metric_facts(text):
    yield from re.findall(r"^# TYPE (.*)", text, re.MULTILINE)
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", text, re.MULTILINE):
        yield from (f"{name} label {label}" for label in re.findall(r'(\w+)="(?:[^"\\]|\\.)*"', labels))


def signature_facts(name, function):
    """A parameter may be added, if it has a default and moves no other."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    needed = [each.name for each in parameters if each.default is each.empty and each.kind not in variable]
    yield f"{name}({', '.join(needed)})"
    for place, each in enumerate(parameters):
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name} argument {place}: {each.name}{default}"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name} keyword {each.name}{default}"
        if each.kind == each.VAR_KEYWORD:
            yield f"{name} takes Options"


def class_facts(name, kind):
    for base in kind.__mro__[1:]:
        if base.__name__ in gpurdma.__all__ or (base.__module__ == "builtins" and base is not object):
            yield f"{name} is a {base.__name__}"
    if name in MADE_BY_USERS:
        yield from signature_facts(name, kind)
    if typing.is_typeddict(kind):
        yield from (f"{name} has {key}" for key in kind.__annotations__)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}: {field.type}" for field in dataclasses.fields(kind))
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("gpurdma")]
    for member in {key for base in ours for key in vars(base) if key[0] != "_" or key in PROTOCOLS}:
        value = getattr(kind, member)
        if inspect.isroutine(value) and member not in PROTOCOLS:
            yield from signature_facts(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def python_facts(objects):
    """The objects show the attributes that their classes do not."""
    for name in gpurdma.__all__:
        yield name
        yield from class_facts(name, getattr(gpurdma, name))
    for each in objects:
        yield from (f"{type(each).__name__}.{key}" for key in vars(each) if key[0] != "_")
