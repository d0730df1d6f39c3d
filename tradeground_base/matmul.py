"""A float32 matrix product that numba kernels can call on blocks of their arrays.

It is built for AVX2: a tile of 6 rows and 16 columns fills 12 of the 16 vector registers. Unlike a BLAS call, it copies
no operand, which makes it faster for few rows. Each result is summed in the order of the inner index, so it does not
depend on the other rows or on the thread count.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, is_jitted
from numpy.typing import NDArray

from tradeground_base.jit import emit_prefetch, jit_kernel
from tradeground_base.openmp import has_openmp_pool
from tradeground_base.simd import (
    FLOAT32_LANES,
    FLOAT32_WIDTH,
    emit_broadcast,
    emit_vector_load,
    emit_vector_store,
    get_element_pointer,
)

PANEL_WIDTH = FLOAT32_WIDTH
"""A panel is a block of this many adjacent columns."""
TILE_ROWS = 6


class MatrixView(NamedTuple):
    """A matrix within the flat, contiguous `array`. Offsets and strides count elements."""

    array: NDArray[Any]
    offset: int
    stride: int
    """The distance between rows. In a right operand it is that between panels, each of which is contiguous."""


class _Tile(NamedTuple):
    """The pointers, strides and sizes of the product of up to `TILE_ROWS` rows and one panel."""

    left: Any
    left_stride: Any
    right: Any
    result: Any
    result_stride: Any
    inner_size: Any
    accumulates: Any
    prefetch_start: Any
    prefetch_stride: Any


def can_use_matmul_kernel() -> bool:
    """Return whether this CPU is of the kind on which `multiply_matrices` was measured to beat torch."""
    import torch

    return torch.backends.cpu.get_cpu_capability() == "AVX2" and has_openmp_pool() and is_jitted(multiply_matrices)


@jit_kernel
def multiply_matrices(
    left: MatrixView,
    right: MatrixView,
    result: MatrixView,
    row_count: int,
    inner_size: int,
    panel_count: int,
    accumulates: bool,
) -> None:
    """Write `left @ right`, shape (row_count, panel_count * PANEL_WIDTH), to `result`, or add it if `accumulates`.

    `right` may hold bfloat16 values, as int16. A panel's columns are then in the order 0, 8, 1, 9 and so on. Nothing is
    checked against the arrays' bounds.
    """
    tile_count = (row_count + TILE_ROWS - 1) // TILE_ROWS
    # Each tile prefetches its share of the next panel, so that memory is read while the products are computed.
    prefetch_stride = (PANEL_WIDTH + tile_count - 1) // tile_count
    min_tile_rows, longer_tile_count = divmod(row_count, tile_count)
    for panel in range(panel_count):
        right_offset = right.offset + panel * right.stride
        first_row = 0
        for tile_index in range(tile_count):
            tile_rows = min_tile_rows + (tile_index < longer_tile_count)
            prefetch_offset = right_offset + right.stride + tile_index * inner_size * prefetch_stride
            tile = _Tile(
                get_element_pointer(left.array, left.offset + first_row * left.stride),
                left.stride,
                get_element_pointer(right.array, right_offset),
                get_element_pointer(result.array, result.offset + first_row * result.stride + panel * PANEL_WIDTH),
                result.stride,
                inner_size,
                accumulates,
                get_element_pointer(right.array, prefetch_offset),
                prefetch_stride,
            )
            _multiply_tile(tile, tile_rows)
            first_row += tile_rows


@intrinsic
def _multiply_tile(_: Any, tile: Any, row_count: Any) -> Any:
    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        fields = _Tile(*cgutils.unpack_tuple(builder, values[0]))
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", values[1], cgutils.intp_t(count))):
                left_rows = _emit_row_pointers(builder, fields.left, fields.left_stride, count)
                builder.call(_define_tile_function(builder.module, fields, count), [*left_rows, *fields])

    return types.void(tile, types.intp), emit_ir


def _define_tile_function(module: ir.Module, fields: _Tile, row_count: int) -> ir.Function:
    """Define the product of `row_count` rows, as a function of a pointer to each left row and of the tile's fields.

    Inlined, or with one pointer for all rows, its loop was measured to lose up to 40% to spilled registers.
    """
    function_type = ir.FunctionType(ir.VoidType(), [fields.left.type] * row_count + [field.type for field in fields])
    function = ir.Function(module, function_type, module.get_unique_name("multiply_tile"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    tile = _Tile(*function.args[row_count:])
    result_rows = _emit_row_pointers(builder, tile.result, tile.result_stride, row_count)
    sums = [cgutils.alloca_once(builder, FLOAT32_LANES, zfill=True) for _ in range(row_count)]
    with builder.if_then(tile.accumulates):
        for row_sum, result_row in zip(sums, result_rows, strict=True):
            builder.store(emit_vector_load(builder, result_row), row_sum)
    with cgutils.for_range(builder, tile.inner_size) as loop:
        emit_prefetch(builder, builder.gep(tile.prefetch_start, [builder.mul(loop.index, tile.prefetch_stride)]))
        right_offset = builder.mul(loop.index, cgutils.intp_t(PANEL_WIDTH))
        vector = _emit_panel_row(builder, builder.gep(tile.right, [right_offset]))
        for row_sum, left_row in zip(sums, function.args, strict=False):
            factor = emit_broadcast(builder, builder.load(builder.gep(left_row, [loop.index])), FLOAT32_LANES)
            product = builder.fmul(vector, factor, flags=["contract"])
            builder.store(builder.fadd(builder.load(row_sum), product, flags=["contract"]), row_sum)
    for row_sum, result_row in zip(sums, result_rows, strict=True):
        emit_vector_store(builder, result_row, builder.load(row_sum))
    builder.ret_void()
    return function


def _emit_panel_row(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Load one row of a panel as float32. Widening a pair of bfloat16 values takes one shift and one mask."""
    if pointer.type.pointee == ir.FloatType():
        return emit_vector_load(builder, pointer)
    pair_lanes = ir.VectorType(cgutils.int32_t, PANEL_WIDTH // 2)
    pairs = builder.load(builder.bitcast(pointer, pair_lanes.as_pointer()), align=2)
    halves = (builder.shl(pairs, pair_lanes(16)), builder.and_(pairs, pair_lanes(-(2**16))))
    lane_indices = ir.VectorType(cgutils.int32_t, PANEL_WIDTH)(list(range(PANEL_WIDTH)))
    return builder.bitcast(builder.shuffle_vector(*halves, lane_indices), FLOAT32_LANES)


def _emit_row_pointers(builder: ir.IRBuilder, first_row: Any, stride: Any, row_count: int) -> list[Any]:
    return [builder.gep(first_row, [builder.mul(stride, cgutils.intp_t(row))]) for row in range(row_count)]
