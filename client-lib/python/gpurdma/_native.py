"""Finds and loads libgpurdma. Calls through ctypes release the GIL."""

from __future__ import annotations

import ctypes
import errno
import operator
import os
import shutil
from pathlib import Path

from .errors import _error, _invalid

SONAME = "libgpurdma.so.0"
# With bin/ and lib/: a build folder if the environment names one, else what the wheel carries.
PREFIX = Path(os.environ.get("GPURDMA_PREFIX") or Path(__file__).parent / "native")

_TYPES = {
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
    "i": ctypes.c_int,
    "u": ctypes.c_uint,
    "z": ctypes.c_size_t,
    "q": ctypes.c_uint64,
    "l": ctypes.c_int64,
    "v": None,
}

# Each is the name, the result's type and the arguments' types.
_CALLS = """
last_error:s: version:s: open:i:pp close:v:p node_address:i:pp
alloc:i:pizpp register_batch:i:ppzup register_file:i:piqqp release:i:p query:i:pp
share_set:i:pzup revoke:i:ps attach_set:i:psupz token_regions:i:s
copy_layout:i:pppp fan_out:i:pzppp prepare:i:pzpp replay:i:ppp prepared_close:v:p explain:i:pppup
fetch_add:i:pqqppp compare_swap:i:pqqqppp watch:i:ppp wait_signal:i:pqqppp lease_open:i:pp lease_close:i:pqpp
cancel:i:pq wait_completion:i:pqip default_queue:p:p queue_poll:i:ppzi queue_fd:i:p
publish_token:i:pss publish_endpoint:i:ps unpublish:i:ps lookup_token:i:psip lookup_endpoint:i:psip
endpoint_open:i:ppp endpoint_close:v:p endpoint_address:i:pp endpoint_query:i:pp
peer_of:i:ppp peer_address:i:pqp peer_forget:i:pq
sendv:i:pqqpzpp recvv:i:pqqqpzpp probe:i:pqqquuip recv_claimed:i:pqpzpp pipe_put:l:pqpz pipe_get:l:pqpz
group_join:i:psiipp group_join_env:i:pspp group_open:i:piipp group_address:i:pp group_connect:i:pp
group_abort:v:p group_close:v:p group_query:i:pp group_send:i:piqpzpp group_recv:i:piqqpzpp
allreduce:i:pppzuupp reduce:i:pppzuuipp reduce_scatter:i:pppzuupp broadcast:i:pppzuipp allgather:i:pppzupp
gather:i:pppzuipp scatter:i:pppzuipp alltoall:i:pppzupp alltoallv:i:pppppppupp barrier:i:ppp
group_force:i:pp group_algorithm:i:pzup algorithm_name:s:u
"""


def _load() -> ctypes.CDLL:
    folder = PREFIX / "lib"
    try:
        for dependency in folder.glob("libprotobuf-c.so*"):
            ctypes.CDLL(str(dependency))
        library = ctypes.CDLL(str(folder / SONAME) if folder.exists() else SONAME)
        for call in _CALLS.split():
            name, result, arguments = call.split(":")
            function = getattr(library, "gpurdma_" + name)
            function.restype = _TYPES[result]
            function.argtypes = [_TYPES[letter] for letter in arguments]
    except (OSError, AttributeError) as problem:
        raise ImportError(
            f"cannot load {SONAME} ({problem}); install the wheel, or set GPURDMA_PREFIX to a build folder"
        ) from problem
    return library


lib = _load()
libc = ctypes.CDLL(None)
libc.free.argtypes = [ctypes.c_void_p]
libc.free.restype = None
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def decode(text: bytes) -> str:
    return text.decode(errors="replace")


def encode(text: str, what: str) -> bytes:
    if not isinstance(text, str) or "\0" in text:
        raise _invalid(f"the {what} must be a str without NUL, and is {text!r:.80}")
    return text.encode(errors="surrogateescape")


def check(status: int) -> int:
    if status < 0:
        raise _error(-status, decode(lib.gpurdma_last_error()))
    return status


def word(value: int, what: str, bits: int = 64) -> int:
    """ctypes would silently cut off what does not fit."""
    if not 0 <= operator.index(value) < 1 << bits:
        raise _error(errno.ERANGE, f"the {what} is {value}; it must be from 0 to 2**{bits} - 1")
    return int(value)


def program(name: str) -> str:
    path = PREFIX / "bin" / name
    found = str(path) if path.exists() else shutil.which(name)
    if not found:
        raise _error(errno.ENOENT, f"there is no {name} in {path.parent} or on PATH; install the wheel")
    return found


def program_environment() -> dict[str, str]:
    """The system's verbs libraries go first where it has them, since its NIC drivers fit only those."""
    folders = [PREFIX / "lib"]
    try:
        ctypes.CDLL("libibverbs.so.1")
        ctypes.CDLL("librdmacm.so.1")
    except OSError:
        folders.append(PREFIX / "lib" / "verbs")
    paths = [*map(str, folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {**os.environ, "LD_LIBRARY_PATH": ":".join(paths)}
