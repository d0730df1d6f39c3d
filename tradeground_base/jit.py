"""numba helpers that let one function run on Python scalars, on NumPy arrays, inside kernels and on torch tensors."""

import inspect
import sys
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import _Intrinsic, intrinsic, is_jitted, overload, register_jitable
from numpy.typing import DTypeLike, NDArray

from tradeground_base.files import hash_files, hash_json

NumberOrArray = Any
"""A float, or a float64 array or tensor with one value for each episode."""

CACHE_LINE_BYTES = 64

# Kernels allocate nothing, so they can skip reference counting, which would cost more than their arithmetic.
_JIT_OPTIONS = {"_nrt": False, "error_model": "numpy"}

# The names of the modules that define a `jitable` function.
_JITABLE_MODULES: set[str] = set()


class KernelCompilationError(Exception):
    """numba cannot compile a kernel on this machine, or its JIT is disabled."""


def select_where(condition: Any, if_true: NumberOrArray, if_false: NumberOrArray) -> NumberOrArray:
    """Return `if_true` where `condition` holds and `if_false` elsewhere, for scalars, arrays or tensors."""
    if isinstance(condition, bool | np.bool_):
        return if_true if condition else if_false
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
    import torch

    # For two Python floats torch would return float32.
    return torch.where(condition, torch.as_tensor(if_true, dtype=torch.float64), if_false)


@overload(select_where, jit_options={"forceinline": True, **_JIT_OPTIONS})
def _overload_select_where[FunctionT: Callable[..., Any]](condition, if_true, if_false):  # type: ignore[no-untyped-def]
    return lambda condition, if_true, if_false: if_true if condition else if_false


@intrinsic
def prefetch_element(_, array, index):  # type: ignore[no-untyped-def]
    """In a kernel, start loading `array[index]` into the CPU cache. An out-of-range index is harmless."""

    def generate_code(context, builder, signature, arguments):  # type: ignore[no-untyped-def]
        array_struct = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(array_struct.strides, 0))
        emit_prefetch(builder, cgutils.pointer_add(builder, array_struct.data, offset))
        return context.get_dummy_value()

    return numba.void(array, numba.uint64), generate_code


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    options = map(cgutils.int32_t, (0, 2, 1))  # read access, locality 2, data cache
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, cgutils.voidptr_t), *options)


def emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *values: Any, flags: Any = ()) -> Any:
    """Declare the external function `name`, and call it with `values` and the fast-math `flags`."""
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values, fastmath=flags)


def jitable[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Leave `function` as plain Python, and let kernels call it too."""
    _JITABLE_MODULES.add(function.__module__)
    return cast(FunctionT, register_jitable(forceinline=True, **_JIT_OPTIONS)(function))


def jit_kernel[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Compile `function` on first use, and cache the machine code on disk."""
    function.__qualname__ += f"_{_hash_dependencies(function.__module__)}"
    return cast(FunctionT, numba.njit(cache=True, **_JIT_OPTIONS)(function))


@cache
def _hash_dependencies(module_name: str) -> str:
    """Hash everything that a kernel in the module `module_name` may inline.

    numba invalidates its cache only when the kernel's own file changes, so this hash is part of the cache's name.
    It follows module-level imports transitively. It covers the source of each compilable function, named tuple and
    enum, and the value of each number that is imported by name, which numba compiles in as a constant.
    """
    source_paths = {Path(__file__)}
    constants: dict[str, str] = {}
    visited_names = {module_name}
    pending_modules = [sys.modules[module_name]]
    while pending_modules:
        module = pending_modules.pop()
        source_paths.add(Path(inspect.getfile(module)))
        for name, value in vars(module).items():
            if isinstance(value, int | float | np.number):
                constants[f"{module.__name__}.{name}"] = repr(value)
            elif inspect.isclass(value) and issubclass(value, tuple | Enum):
                source_paths.add(Path(inspect.getfile(value)))
            elif (dependency_name := _find_compilable_module(value)) and dependency_name not in visited_names:
                visited_names.add(dependency_name)
                pending_modules.append(sys.modules[dependency_name])
    return hash_json([hash_files(source_paths), sorted(constants.items())])[:12]


def _find_compilable_module(value: Any) -> str | None:
    """Return the name of the module that is or defines `value`, if a kernel can call code in that module."""
    if is_jitted(value) or isinstance(value, _Intrinsic):
        return str(value.__module__)
    if inspect.isfunction(value) and value.__module__ in _JITABLE_MODULES:
        return value.__module__
    if inspect.ismodule(value) and value.__name__ in _JITABLE_MODULES:
        return value.__name__
    return None


def allocate_aligned_zeros(count: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Return a zeroed array of shape (count,) whose data starts at a cache line boundary."""
    memory = np.zeros(count * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(count, dtype, memory, -memory.ctypes.data % CACHE_LINE_BYTES)


def bind_kernel(jitted_kernel: Any, fixed_arguments: tuple[Any, ...], like: tuple[Any, ...] = ()) -> Callable[..., Any]:
    """Return the kernel with its first arguments bound. Calls bypass numba's type dispatch.

    The remaining arguments must have exactly the types of `like`. Raises `KernelCompilationError` if the kernel
    does not compile for those types.
    """
    if not is_jitted(jitted_kernel):
        raise KernelCompilationError(f"The kernel {jitted_kernel.__name__} is not compiled: NUMBA_DISABLE_JIT is set.")
    signature = tuple(map(numba.typeof, (*fixed_arguments, *like)))
    try:
        entry_point = jitted_kernel.compile(signature)
    except Exception as error:  # an intrinsic that a numba release breaks can raise any type
        raise KernelCompilationError(f"The kernel {jitted_kernel.__name__} does not compile: {error}") from error
    return partial(entry_point, *fixed_arguments)
