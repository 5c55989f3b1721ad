"""Exceptions. Each carries the library's errno, and its message with the cause and the remedy."""

from __future__ import annotations

import errno


class Error(OSError):
    """Any failure. `outcome_unknown` says that bytes, a signal or a message may have landed."""

    outcome_unknown = False

    def __str__(self) -> str:
        return str(self.strerror)


class ArgumentError(Error, ValueError):
    """A bad range, shape, type or option; retrying will not help."""


class AccessError(Error, PermissionError):
    """The destination is read-only, or the token lacks the access."""


class ClosedError(Error, ValueError):
    """The region, endpoint, group or client has been closed."""


class ForkedError(Error):
    """The object was made before a fork; the child needs a client of its own."""


class GoneError(Error):
    """The other side has ended, revoked its token or closed its lease."""


class UnreachableError(Error, ConnectionError):
    """A daemon cannot be reached for now."""


class CancelledError(Error):
    """The request was cancelled, or its region was closed."""


class DeadlineError(Error, TimeoutError):
    """A request passed its deadline and has ended."""


class StillRunningError(Error, TimeoutError):
    """A wait ran out of time; the request goes on."""


class TruncatedError(Error):
    """A message was longer than its buffer."""


class NotFoundError(Error, LookupError):
    """Nobody has published the name."""


_KINDS: dict[int, type[Error]] = {
    errno.EINVAL: ArgumentError,
    errno.ERANGE: ArgumentError,
    errno.E2BIG: ArgumentError,
    errno.EBADMSG: ArgumentError,
    errno.EACCES: AccessError,
    errno.EBADF: ClosedError,
    errno.ECHILD: ForkedError,
    errno.EOWNERDEAD: GoneError,
    errno.EKEYREVOKED: GoneError,
    errno.ESTALE: GoneError,
    errno.ECONNREFUSED: UnreachableError,
    errno.ECONNRESET: UnreachableError,
    errno.EHOSTUNREACH: UnreachableError,
    errno.ECANCELED: CancelledError,
    errno.ETIMEDOUT: DeadlineError,
    errno.EINPROGRESS: StillRunningError,
    errno.EMSGSIZE: TruncatedError,
    errno.ENOENT: NotFoundError,
}


def _error(number: int, message: str) -> Error:
    return _KINDS.get(number, Error)(number, message)


def _invalid(message: str) -> Error:
    return _error(errno.EINVAL, message)
