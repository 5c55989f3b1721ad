"""The sides of copies: views, pages, pieces and fields, and arrays that stand for a view of themselves."""

from __future__ import annotations

import ctypes
import errno
import json
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy

from . import _structs as c
from ._arrays import DType, describe, integers, require_writable, runs
from ._native import check, decode, lib, libc
from ._resource import Using
from .errors import _error, _invalid
from .options import Options, Submission
from .request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .client import Client
    from .region import Region


class Side:
    """Bytes in the order in which they are copied. Two typed sides must agree in shape and type, and any others
    only in size."""

    shape: tuple[int, ...]
    _dtype: DType
    _typed: bool
    _regions: Sequence[Region]

    @property
    def client(self) -> Client:
        return self._regions[0]._client

    def _layout(self, submission: Submission) -> c.Layout:
        raise NotImplementedError

    @property
    def dtype(self) -> str | None:
        """None for plain bytes."""
        return self._dtype.name if self._typed else None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self._dtype.itemsize

    def copy_from(self, source: Any, **options: Unpack[Options]) -> Request:
        """Starts one planned copy. The source is another side, or an array."""
        return self.client.copy(self, source, **options)

    def copy_to(self, destination: Any, **options: Unpack[Options]) -> Request:
        return self.client.copy(destination, self, **options)


def _strided(layout: c.Layout, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> c.Layout:
    dims, layout.bytes = runs(shape, strides, itemsize)
    if len(dims) > c.DIMS_MAX:
        raise _error(errno.E2BIG, f"the view has {len(dims)} strided dimensions; a copy takes {c.DIMS_MAX}")
    layout.dim_count = len(dims)
    layout.dims[: 2 * len(dims)] = [number for dim in dims for number in dim]
    return layout


class View(Side):
    """A strided part of a region, indexed as in NumPy. An array of indices, first, gives Pages."""

    def __init__(
        self, region: Region, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, typed: bool
    ) -> None:
        self.region, self.offset, self.shape, self.strides = region, offset, shape, strides
        self._dtype, self._typed, self._regions = dtype, typed, (region,)

    def _layout(self, submission: Submission) -> c.Layout:
        layout = c.Layout(region=submission.use(self.region), offset=self.offset if self.nbytes else 0)
        _strided(layout, self.shape, self.strides, self._dtype.itemsize)
        layout.kind = c.LAYOUT_STRIDED if layout.dim_count else c.LAYOUT_CONTIGUOUS
        return layout

    def _with(self, offset: int, dims: Sequence[tuple[int, int]]) -> View:
        shape, strides = tuple(count for count, _ in dims), tuple(stride for _, stride in dims)
        return View(self.region, offset, shape, strides, self._dtype, self._typed)

    def _slice(self, keys: tuple[Any, ...]) -> View:
        if any(key is ... for key in keys):
            at = [key is ... for key in keys].index(True)
            keys = (*keys[:at], *[slice(None)] * (len(self.shape) - len(keys) + 1), *keys[at + 1 :])
        if len(keys) > len(self.shape):
            raise IndexError(f"{len(keys)} indices are too many for the shape {self.shape}")
        offset, dims = self.offset, []
        for key, count, stride in zip(keys, self.shape, self.strides):
            if isinstance(key, slice):
                chosen = range(count)[key]
                offset += chosen.start * stride
                dims.append((len(chosen), chosen.step * stride))
            elif -count <= operator.index(key) < count:
                offset += operator.index(key) % count * stride
            else:
                raise IndexError(f"the index {key} is outside a dimension of {count}")
        return self._with(offset, dims + list(zip(self.shape, self.strides))[len(keys) :])

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if keys and (isinstance(keys[0], list | range) or int(getattr(keys[0], "ndim", 0)) > 0):
            return Pages([self._slice((slice(None), *keys[1:]))], keys[0])._without_layers()
        return self._slice(keys)

    def permute(self, *axes: int) -> View:
        if sorted(axes) != list(range(len(self.shape))):
            raise _invalid(f"{axes} is no order of the axes of the shape {self.shape}")
        return self._with(self.offset, [(self.shape[axis], self.strides[axis]) for axis in axes])

    def untyped(self) -> View:
        """The same bytes, to be copied to or from any side of their size."""
        return View(self.region, self.offset, self.shape, self.strides, self._dtype, False)

    def __repr__(self) -> str:
        return f"<gpurdma.{type(self).__name__} {self.dtype or 'bytes'} {self.shape}>"


def _some(views: Sequence[View], what: str) -> View:
    if not len(views) or not all(isinstance(view, View) for view in views):
        raise _invalid(f"{what} are made of one or more regions or views; register the arrays first")
    return views[0]


class Pages(Side):
    """The same rows of each of several like views, such as one request's pages in every layer of a KV cache.

    An int64 index array on the host is not copied, so leave it as it is until the copy has been started."""

    def __init__(self, layers: Sequence[View], indices: Any) -> None:
        first = self._first = _some(layers, "pages")
        geometry = operator.attrgetter("offset", "shape", "strides", "_dtype")
        if not first.shape or any(geometry(layer) != geometry(first) for layer in layers):
            raise _invalid("the layers must be arrays of one shape, type and place in their regions")
        runs(first.shape, first.strides, 1)
        self._regions = [layer.region for layer in layers]
        self._indices = integers(indices, "page indices")
        if self._indices.size and self._indices.max() >= first.shape[0]:
            raise IndexError(
                f"the page index {self._indices.max().view('int64')} is not from 0 to {first.shape[0] - 1}"
            )
        self.shape = (len(layers), self._indices.size, *first.shape[1:])
        self._dtype, self._typed = first._dtype, first._typed

    def _without_layers(self) -> Pages:
        self.shape = self.shape[1:]
        return self

    def _layout(self, submission: Submission) -> c.Layout:
        first = self._first
        if not self.nbytes:
            return c.Layout(region=submission.use(first.region))
        regions = (ctypes.c_void_p * len(self._regions))(*map(submission.use, self._regions))
        submission.keep(regions)
        layout = c.Layout(kind=c.LAYOUT_PAGES, offset=first.offset, page_stride=first.strides[0])
        layout.pages, layout.count = self._indices.ctypes.data, self._indices.size
        layout.regions, layout.region_count = ctypes.addressof(regions), len(regions)
        return _strided(layout, first.shape[1:], first.strides[1:], self._dtype.itemsize)


class _Table(Side):
    """Plain bytes that a table of three numbers a row describes."""

    _dtype, _typed = DType("uint8", 1), False
    _table: Any


def _dense_bytes(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, what: str) -> int:
    dims, run = runs(shape, strides, dtype.itemsize)
    if dims:
        raise _invalid(f"each {what} must be contiguous")
    return run


class Pieces(_Table):
    """Contiguous views of any regions, end to end, such as the tensors of a model."""

    def __init__(self, views: Sequence[View]) -> None:
        _some(views, "pieces")
        self._regions = list({view.region: None for view in views})
        rows = [(v.region._pointer, v.offset, _dense_bytes(v.shape, v.strides, v._dtype, "piece")) for v in views]
        self._table = numpy.array(rows, numpy.uint64)
        self.shape = (sum(row[2] for row in rows),)

    @classmethod
    def of(cls, region: Region, offsets: Any, sizes: Any) -> Pieces:
        """From two arrays, in bytes."""
        offsets, sizes = integers(offsets, "offsets"), integers(sizes, "sizes")
        if offsets.size != sizes.size:
            raise _invalid(f"there are {offsets.size} offsets and {sizes.size} sizes; give one of each a piece")
        pieces = cls([region[0:0] if region.shape else region])
        pieces._table = numpy.column_stack((numpy.full(offsets.size, region._pointer, numpy.uint64), offsets, sizes))
        pieces.shape = (int(sizes.sum()),)
        return pieces

    def _layout(self, submission: Submission) -> c.Layout:
        pointers = [submission.use(region) for region in self._regions]
        if not self.nbytes:
            return c.Layout(region=pointers[0])
        return c.Layout(kind=c.LAYOUT_PIECES, pieces=self._table.ctypes.data, count=len(self._table))


class Fields(_Table):
    """Equally long views of one region, row by row and view by view: the columns of an array of structs."""

    def __init__(self, views: Sequence[View]) -> None:
        first = _some(views, "fields")
        if not first.shape or any(v.region is not first.region or v.shape[:1] != first.shape[:1] for v in views):
            raise _invalid("fields must be views of one region with equally many rows")
        for view in views:
            runs(view.shape, view.strides, 1)
        rows = [(v.offset, v.strides[0], _dense_bytes(v.shape[1:], v.strides[1:], v._dtype, "field")) for v in views]
        self._regions, self._table = [first.region], numpy.array(rows, numpy.uint64)
        self.shape = (first.shape[0], sum(row[2] for row in rows))

    def _layout(self, submission: Submission) -> c.Layout:
        layout = c.Layout(kind=c.LAYOUT_FIELDS, region=submission.use(self._regions[0]), records=self.shape[0])
        layout.fields, layout.count = self._table.ctypes.data, len(self._table)
        return layout


def _side_of(submission: Submission, value: Any, role: str) -> Side:
    """An array outside every region is registered for this call alone."""
    if isinstance(value, Side):
        if role == "destination":
            for region in value._regions:
                region._require_writable(role)
        return value
    array = describe(value)
    if role == "destination":
        require_writable(array, role)
    submission.arrays.append(array)
    region, offset = submission.client._region_around(array, submission.temporaries)
    return View(region, offset, array.shape, array.strides, array.dtype, array.typed)


def _check_match(destination: Side, source: Side) -> None:
    if destination._typed and source._typed:
        if destination._dtype != source._dtype:
            raise _invalid(f"the types differ: the destination is {destination.dtype}, the source {source.dtype}")
        if destination.shape != source.shape:
            raise _invalid(f"the shapes differ: the destination is {destination.shape}, the source {source.shape}")
    elif destination.nbytes != source.nbytes:
        raise _invalid(f"the sizes differ: the destination has {destination.nbytes} bytes, the source {source.nbytes}")


def _encode(submission: Submission, destinations: Sequence[Any], source: Any) -> tuple[Any, Any]:
    """An array of pointers to the destinations' layouts, and a pointer to the source's."""
    if not len(destinations):
        raise _invalid("there is no destination; give at least one")
    origin = _side_of(submission, source, "source")
    sides = [_side_of(submission, destination, "destination") for destination in destinations]
    for side in sides:
        _check_match(side, origin)
    layouts = [side._layout(submission) for side in (*sides, origin)]
    submission.keep(layouts)
    return (ctypes.c_void_p * len(sides))(*map(ctypes.addressof, layouts[:-1])), ctypes.byref(layouts[-1])


def _explain(client: Client, destination: Any, source: Any, as_json: bool, options: Options) -> Any:
    text = ctypes.c_void_p()
    with Submission(client) as submission:
        destinations, origin = _encode(submission, [destination], source)
        opts = submission.read(options)
        with Using(submission.resources):
            flags = c.EXPLAIN_JSON if as_json else 0
            check(lib.gpurdma_explain(destinations[0], origin, ctypes.byref(opts), flags, ctypes.byref(text)))
    answer = decode(ctypes.string_at(text))
    libc.free(text)
    return json.loads(answer) if as_json else answer
