"""ctypes checks nothing, so the compiler compares the package's declarations with the headers."""

import ctypes
import re
import subprocess
from pathlib import Path

from gpurdma import _native, _structs, group

INCLUDE = Path(__file__).parents[2] / "client-lib/include"
LETTERS = {"int": "i", "unsigned int": "u", "size_t": "z", "ssize_t": "l", "int64_t": "l", "void": "v"}
LETTERS.update(dict.fromkeys(["uint64_t", "gpurdma_request", "gpurdma_peer"], "q"))


def compiled(lines, *options):
    source = "\n".join(["#include <stddef.h>", "#include <gpurdma.h>", *lines])
    command = ["gcc", "-fsyntax-only", f"-I{INCLUDE}", *options, "-x", "c", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def must_hold(conditions):
    assert len(conditions) > 50
    compiled(f'_Static_assert({condition}, "{condition}");' for condition in conditions)


def test_structs():
    conditions = []
    for name, kind in vars(_structs).items():
        if isinstance(kind, type) and issubclass(kind, ctypes.Structure) and kind is not _structs.Sized:
            struct = "struct gpurdma" + re.sub("[A-Z]", r"_\g<0>", name).lower()
            conditions.append(f"sizeof({struct}) == {ctypes.sizeof(kind)}")
            for field in {field for base in (kind, kind.__base__) for field, _ in getattr(base, "_fields_", ())}:
                conditions.append(f"offsetof({struct}, {field}) == {getattr(kind, field).offset}")
                conditions.append(f"sizeof((({struct} *)0)->{field}) == {getattr(kind, field).size}")
    must_hold(conditions)


def test_constants():
    constants = {name: value for name, value in vars(_structs).items() if name.isupper() and isinstance(value, int)}
    tables = [
        ("CHANNEL_", _structs.CHANNELS),
        ("WAY_", _structs.WAYS),
        ("PRIORITY_", _structs.PRIORITIES),
        ("", group._OPERATIONS),
        ("", {name.replace("bfloat", "bf").replace("float", "fp"): value for name, value in group._TYPES.items()}),
        ("WITHIN_", group._WITHIN),
        ("ACROSS_", group._ACROSS),
    ]
    for prefix, table in tables:
        for name, value in table.items():
            constants[("" if name == "automatic" else prefix) + name.upper().replace("-", "_")] = value
    must_hold([f"GPURDMA_{name} == {value}ULL" for name, value in constants.items()])


def test_calls(tmp_path):
    compiled([], "-aux-info", tmp_path / "prototypes")
    declared = {}
    for result, name, arguments in re.findall(
        r"extern (.*?)gpurdma_(\w+) \((.*)\);", (tmp_path / "prototypes").read_text()
    ):
        kinds = [kind.strip() for kind in [result, *(arguments.split(",") if arguments != "void" else [])]]
        declared[name] = "".join("p" if "*" in kind else LETTERS.get(kind, f"<{kind}>") for kind in kinds)
    bound = {
        name: (result + rest).replace("s", "p") for name, result, rest in (c.split(":") for c in _native._CALLS.split())
    }
    assert bound == {name: declared[name] for name in bound}
