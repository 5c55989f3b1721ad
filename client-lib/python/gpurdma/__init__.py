"""GPU-RDMA as a service: copies, messages and collectives on PyTorch, CuPy and NumPy arrays."""

from . import _torch_hook
from ._native import lib as _lib
from .client import Client
from .daemon import Daemon
from .endpoint import Endpoint, EndpointInfo, Envelope
from .errors import (
    AccessError,
    ArgumentError,
    CancelledError,
    ClosedError,
    DeadlineError,
    Error,
    ForkedError,
    GoneError,
    NotFoundError,
    StillRunningError,
    TruncatedError,
    UnreachableError,
)
from .group import Group, GroupInfo
from .layouts import Fields, Pages, Pieces, Side, View
from .options import Message, Options, Signal
from .prepared import Prepared
from .region import Region, RegionInfo, Token
from .request import Request, Result

__version__: str = _lib.gpurdma_version().decode()
_torch_hook.install()

__all__ = [
    "AccessError",
    "ArgumentError",
    "CancelledError",
    "Client",
    "ClosedError",
    "Daemon",
    "DeadlineError",
    "Endpoint",
    "EndpointInfo",
    "Envelope",
    "Error",
    "Fields",
    "ForkedError",
    "GoneError",
    "Group",
    "GroupInfo",
    "Message",
    "NotFoundError",
    "Options",
    "Pages",
    "Pieces",
    "Prepared",
    "Region",
    "RegionInfo",
    "Request",
    "Result",
    "Side",
    "Signal",
    "StillRunningError",
    "Token",
    "TruncatedError",
    "UnreachableError",
    "View",
]
