"""SIMD vector types for numba, which keep a kernel's partial sums in vector registers.

numba vectorizes only innermost loops, so a rolling window or a matrix product would otherwise need one pass over memory
per term. Vectors support +, -, * and / with each other and with floats. LLVM splits them to the CPU's register width.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tradeground_base.jit import emit_call, jitable

SimdVector = Any
"""A vector of `FLOAT64_WIDTH` float64 values or `FLOAT32_WIDTH` float32 values, in kernel annotations."""
FLOAT64_WIDTH = 32 if binding.get_host_cpu_features().get("avx512f") else 8
"""The widest vector for which a correlation's seven live values fit in the CPU's registers."""
FLOAT32_WIDTH = 16
"""Two AVX2 registers, and one cache line."""
FLOAT32_LANES = ir.VectorType(ir.FloatType(), FLOAT32_WIDTH)
_INT32_LANES = ir.VectorType(cgutils.int32_t, FLOAT32_WIDTH)
COUNTER_ZERO = 2.0**52
"""The initial value of a counter for `increment_if_less`. Consecutive float64 values above it differ by 1."""
_MAX_EXP_ARGUMENT = 64.0
# Adding this rounds a float32 to an integer, and leaves that integer plus the exponent bias in the lowest bits.
_EXPONENT_ROUNDING_OFFSET = 1.5 * 2**23 + 127
_LOG_2_HIGH = 355 / 512  # Its products with small integers are exact in float32.
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH


class _SimdVectorType(types.Type):
    def __init__(self, dtype: types.Float, llvm_type: ir.VectorType) -> None:
        super().__init__(f"simd_{dtype}")
        self.dtype = dtype
        self.llvm_type = llvm_type


register_model(_SimdVectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm_type))
_FLOAT64_VECTOR = _SimdVectorType(types.float64, ir.VectorType(ir.DoubleType(), FLOAT64_WIDTH))
_FLOAT32_VECTOR = _SimdVectorType(types.float32, FLOAT32_LANES)


def _select_vector_type(dtype: Any) -> _SimdVectorType:
    return _FLOAT32_VECTOR if dtype == types.float32 else _FLOAT64_VECTOR


def _find_vector_type(*operand_types: Any) -> _SimdVectorType | None:
    return next((operand for operand in operand_types if isinstance(operand, _SimdVectorType)), None)


def _build_vector_lowering(emit_ir: Callable[..., Any]) -> Callable[..., Any]:
    """Return a lowering that calls `emit_ir` with every scalar operand broadcast to the result's vector type."""

    def lower_call(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        vector = signature.return_type

        def convert_operand(value: Any, value_type: Any) -> Any:
            if value_type == vector:
                return value
            return emit_broadcast(builder, context.cast(builder, value, value_type, vector.dtype), vector.llvm_type)

        return emit_ir(builder, *map(convert_operand, values, signature.args))

    return lower_call


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, llvm_type: ir.VectorType) -> ir.Value:
    first_lane = builder.insert_element(llvm_type(None), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(cgutils.int32_t, llvm_type.count)(None))


def emit_vector_load(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    element_type = pointer.type.pointee
    width = FLOAT64_WIDTH if element_type == ir.DoubleType() else FLOAT32_WIDTH
    return builder.load(builder.bitcast(pointer, ir.VectorType(element_type, width).as_pointer()), align=4)


def emit_vector_store(builder: ir.IRBuilder, pointer: ir.Value, lanes: ir.Value) -> None:
    builder.store(lanes, builder.bitcast(pointer, lanes.type.as_pointer()), align=4)


def _emit_llvm_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *operands: Any, flags: Any = ()) -> Any:
    vector = operands[-1].type
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return emit_call(builder, full_name, return_type, *operands, flags=flags)


@intrinsic
def get_element_pointer(_: Any, array: Any, offset: Any) -> Any:
    """Return a pointer to the element at the flat index `offset` of the contiguous `array`, without a bounds check."""

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return _emit_pointer(context, builder, signature, values)

    return (types.CPointer(array.dtype)(array, types.intp), emit_ir) if array.layout == "C" else None


def _emit_pointer(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Return the vector at the flat index `offset` of the contiguous `array`, without a bounds check."""

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return emit_vector_load(builder, _emit_pointer(context, builder, signature, values))

    vector = _select_vector_type(array.dtype)
    return (vector(array, types.intp), emit_ir) if (array.dtype, array.layout) == (vector.dtype, "C") else None


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        emit_vector_store(builder, _emit_pointer(context, builder, signature, values), values[2])

    is_supported = (array.dtype, array.layout) == (vector.dtype, "C")
    return (types.void(array, types.intp, vector), emit_ir) if is_supported else None


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a float32 vector for a float32 `value`, and a float64 vector for any other number."""
    return _select_vector_type(value)(value), _build_vector_lowering(lambda _, vector: vector)


@intrinsic
def select_less(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    def emit_ir(builder: ir.IRBuilder, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), if_true, if_false)

    vector = _find_vector_type(left, right)
    return (vector(left, right, if_true, if_false), _build_vector_lowering(emit_ir)) if vector else None


@intrinsic
def increment_if_less(_: Any, counter: Any, left: Any, right: Any) -> Any:
    """Add 1 to the bit pattern of `counter` where `left` < `right`. It is one instruction after the comparison."""

    def emit_ir(builder: ir.IRBuilder, counter: Any, left: Any, right: Any) -> Any:
        integer_vector = ir.VectorType(ir.IntType(64), FLOAT64_WIDTH)
        mask = builder.sext(builder.fcmp_ordered("<", left, right), integer_vector)
        return builder.bitcast(builder.sub(builder.bitcast(counter, integer_vector), mask), counter.type)

    return _FLOAT64_VECTOR(counter, left, right), _build_vector_lowering(emit_ir)


@intrinsic
def compute_sqrt(_: Any, vector: Any) -> Any:
    emit_ir = _build_vector_lowering(lambda builder, lanes: _emit_llvm_call(builder, "sqrt", lanes.type, lanes))
    return vector(vector), emit_ir


@intrinsic
def _shift_into_exponent(_: Any, vector: Any) -> Any:
    """Return the float32 vector whose sign and exponent bits are the lowest nine bits of `vector`."""

    def emit_ir(builder: ir.IRBuilder, lanes: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(lanes, _INT32_LANES), _INT32_LANES(23)), lanes.type)

    return _FLOAT32_VECTOR(_FLOAT32_VECTOR), _build_vector_lowering(emit_ir)


@jitable
def compute_exp(vector: SimdVector) -> SimdVector:
    """Return the exponential of a float32 `vector`, within 3e-7 of its value.

    Below -64 it is 0, which keeps slow subnormal numbers out of later products. Above 64 it is exp(64).
    """
    argument = select_less(_MAX_EXP_ARGUMENT, vector, _MAX_EXP_ARGUMENT, vector)
    shifted = argument * (1 / math.log(2)) + _EXPONENT_ROUNDING_OFFSET
    exponent = shifted - _EXPONENT_ROUNDING_OFFSET
    x = argument - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW
    taylor_sum = 1.0 + x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return select_less(vector, -_MAX_EXP_ARGUMENT, 0.0, taylor_sum * _shift_into_exponent(shifted))


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        element = vector.llvm_type.element
        return _emit_llvm_call(builder, "vector.reduce.fadd", element, element(0), values[0], flags=["reassoc"])

    return vector.dtype(vector), emit_ir


@intrinsic
def find_max_lane(_: Any, vector: Any) -> Any:
    """Return the largest lane of `vector`, which must have no NaN."""

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return _emit_llvm_call(builder, "vector.reduce.fmax", vector.llvm_type.element, values[0], flags=["nnan"])

    return vector.dtype(vector), emit_ir


def _register_operator(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: _find_vector_type(left, right))
    emit_ir = _build_vector_lowering(
        lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])
    )
    for operand_types in (
        (_SimdVectorType, _SimdVectorType),
        (_SimdVectorType, types.Float),
        (types.Float, _SimdVectorType),
    ):
        lower_builtin(operation, *operand_types)(emit_ir)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")
