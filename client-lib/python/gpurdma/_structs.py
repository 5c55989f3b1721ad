"""The structs and constants of gpurdma.h."""

from __future__ import annotations

import ctypes
from ctypes import c_char, c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

HOST = -1
READ, WRITE = 1, 2
TOKEN_MAX = 512
NODE_ADDRESS_MAX = 264
ADDRESS_BYTES = 64
DIMS_MAX = 5
EXACT_TAG = 2**64 - 1
REGISTER_NO_STAGED = ATTACH_NO_WAIT = EXPLAIN_JSON = PROBE_CLAIM = GROUP_NO_MAPPING = 1
DURABLE, WITH_DATA, BUFFERED, UNTIL_MATCHED, ON_STREAM = 2, 64, 128, 256, 512
PACK_SRC, PACK_DST, NO_PACK_SRC, NO_PACK_DST = 4, 8, 16, 32
SIGNAL_SET, SIGNAL_ADD = 1, 2
OUTCOME_UNKNOWN, HAS_DATA, FELL_BACK = 1, 2, 4
LAYOUT_CONTIGUOUS, LAYOUT_STRIDED, LAYOUT_FIELDS, LAYOUT_PAGES, LAYOUT_PIECES = range(5)
CHANNELS = {"memcpy": 1, "tcp": 2, "verbs": 4, "gpu": 8, "staged": 16, "file": 32}
WAYS = {"shared": 1, "direct": 2, "ipc": 4, "staged": 8, "file": 16}
PRIORITIES = {"bulk": -1, "normal": 0, "urgent": 1}


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Sized(ctypes.Structure):
    _fields_ = _fields((c_size_t, "size"))

    def __init__(self, **values: Any) -> None:
        super().__init__(ctypes.sizeof(self), **values)


class OpenOpts(Sized):
    _fields_ = _fields((c_char_p, "socket job name_space"))


class Range(ctypes.Structure):
    _fields_ = _fields((c_void_p, "address"), (c_size_t, "size"))


class RegionInfo(Sized):
    _fields_ = _fields(
        (c_uint64, "bytes"),
        (c_void_p, "address"),
        (c_int, "device"),
        (c_uint, "ways access remote"),
        (c_char * 512, "why"),
    )


class CopyOpts(Sized):
    _fields_ = _fields(
        (c_uint, "flags"),
        (c_int, "priority"),
        (c_void_p, "context queue"),
        (c_uint64, "timeout_ms lease"),
        (c_uint, "require_channels avoid_channels"),
        (c_void_p, "signal_region"),
        (c_uint64, "signal_offset signal_value"),
        (c_uint, "signal chunk_bytes"),
        (c_void_p, "message"),
        (c_uint64, "data"),
        (c_uint, "topic reserved"),
        (c_void_p, "stream"),
    )


class Layout(Sized):
    _fields_ = _fields(
        (c_uint, "kind dim_count"),
        (c_void_p, "region"),
        (c_uint64, "offset bytes"),
        (c_uint64 * (2 * DIMS_MAX), "dims"),
        (c_size_t, "count"),
        (c_void_p, "fields"),
        (c_uint64, "records"),
        (c_void_p, "pieces pages"),
        (c_uint64, "page_stride"),
        (c_void_p, "regions"),
        (c_size_t, "region_count"),
    )


class Completion(Sized):
    _fields_ = _fields(
        (c_uint64, "request"),
        (c_void_p, "context"),
        (c_int, "status"),
        (c_uint, "flags"),
        (c_char_p, "cause"),
        (c_uint64, "bytes started_ns finished_ns"),
        (c_uint16 * 8, "path"),
        (c_uint64, "peer tag data message_bytes"),
    )


class Address(ctypes.Structure):
    _fields_ = _fields((c_uint8 * ADDRESS_BYTES, "bytes"))


class EndpointOpts(Sized):
    _fields_ = _fields((c_uint64, "unmatched_bytes"))


class EndpointInfo(Sized):
    _fields_ = _fields((c_uint64, "waiting waiting_bytes copied fell_back"), (c_char * 512, "why"))


class Envelope(Sized):
    _fields_ = _fields((c_uint64, "peer tag data bytes claim"), (c_uint, "flags reserved"))


class Message(Sized):
    _fields_ = _fields((c_void_p, "endpoint"), (c_uint64, "to tag"), (c_char_p, "buffer"), (c_size_t, "bytes"))


class GroupOpts(Sized):
    _fields_ = _fields((c_uint64, "join_timeout_ms timeout_ms"), (c_uint, "flags reserved"))


class GroupInfo(Sized):
    _fields_ = _fields(
        (c_int, "rank ranks node nodes local_rank local_ranks status culprit"),
        (c_uint64, "scratch_bytes"),
        (c_char * 512, "why"),
    )


class Algorithm(Sized):
    _fields_ = _fields((c_uint, "within across"))
