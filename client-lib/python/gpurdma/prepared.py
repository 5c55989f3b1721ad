"""Copies that are checked and encoded once."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _structs as c
from ._native import check, lib
from ._resource import Resource, Using, free_once
from .errors import _invalid
from .layouts import _encode
from .options import Options, Submission
from .request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .client import Client


def _pointers(all_opts: list[c.CopyOpts]) -> Any:
    return (ctypes.c_void_p * len(all_opts))(*map(ctypes.addressof, all_opts))


def _options_of_each(count: int, each: Sequence[Options] | None, common: Options) -> list[Options]:
    if each is not None and len(each) != count:
        raise _invalid(f"there are options for {len(each)} destinations of {count}; give one dict for each")
    return [{**common, **own} for own in each or [Options()] * count]


class Prepared(Resource):
    """A copy or a fan-out, for any number of replays. It keeps its arrays alive."""

    _kind = "prepared copy"

    def __init__(self, client: Client, destinations: Sequence[Any], source: Any) -> None:
        pointer = ctypes.c_void_p()
        with Submission(client) as submission:
            layouts, origin = _encode(submission, destinations, source)
            with Using(submission.resources):
                check(lib.gpurdma_prepare(layouts, len(layouts), origin, ctypes.byref(pointer)))
                self._client, self._count = client, len(layouts)
                self._uses, self._arrays = submission.resources, submission.arrays
                self._own_regions, submission.temporaries = submission.temporaries, []
                super().__init__(pointer.value or 0, client)

    def _free(self) -> None:
        free_once(lib.gpurdma_prepared_close, self._unfreed)
        for region in self._own_regions:
            region._close_now()
        self._arrays = []

    def replay(self, each: Sequence[Options] | None = None, **options: Unpack[Options]) -> list[Request]:
        """Returns a request for each destination. `each` has options for one, such as its signal."""
        submission = Submission(self._client)
        pointer = submission.use(self, self._kind)
        submission.resources += self._uses
        submission.arrays += self._arrays
        return submission.submit_all(
            _options_of_each(self._count, each, options),
            lambda all_opts, ids: lib.gpurdma_replay(pointer, _pointers(all_opts), ids),
        )
