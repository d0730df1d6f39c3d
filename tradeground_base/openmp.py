"""Run a numba function on the threads of torch's OpenMP pool.

numba's `prange` can start a pool of its own. Its threads and torch's would then spin on the same cores while they wait.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tradeground_base.jit import emit_call

_POINTER = [types.voidptr]


@cache
def has_openmp_pool() -> bool:
    """Return whether torch has loaded a runtime with GNU OpenMP's interface, which `run_tasks` requires."""
    import torch

    return sys.platform == "linux" and torch.backends.openmp.is_available() and _has_symbol("GOMP_parallel")


def _has_symbol(name: str) -> bool:
    return hasattr(ctypes.CDLL(None), name)


@intrinsic
def run_tasks(typing_context: Any, function: Any, task_count: Any, thread_count: Any, arguments: Any) -> Any:
    """In a kernel, call the `jitable` `function(task_index, thread_index, *arguments)` once for each task.

    Each of at most `thread_count` threads takes the next task when it is free. `function` must raise no exception.
    """
    call_signature = typing_context.resolve_function_type(function, (types.intp, types.intp, *arguments), {})

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        shared_state = cgutils.make_anonymous_struct(builder, [cgutils.intp_t(0), values[1], values[3]])

        # A call of `function` returns its status to the caller, which therefore needs numba's calling convention.
        worker, worker_builder = _define_function(builder, context.call_conv.get_function_type(types.none, _POINTER))
        (address,) = context.call_conv.decode_arguments(worker_builder, _POINTER, worker)
        state_pointer = worker_builder.bitcast(address, shared_state.type.as_pointer())
        _emit_task_loop(worker_builder, state_pointer, context.get_function(function, call_signature))
        context.call_conv.return_native_none(worker_builder)

        entry, entry_builder = _define_function(builder, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]))
        context.call_conv.call_function(entry_builder, worker, types.none, _POINTER, entry.args)
        entry_builder.ret_void()

        address = builder.bitcast(cgutils.alloca_once_value(builder, shared_state), cgutils.voidptr_t)
        flags = cgutils.int32_t(0)
        emit_call(builder, "GOMP_parallel", ir.VoidType(), entry, address, values[2], flags)

    return types.void(function, types.intp, types.int32, arguments), emit_ir


def _emit_task_loop(builder: ir.IRBuilder, state_pointer: ir.Value, emit_task: Callable[..., Any]) -> None:
    """`state_pointer` points to the index of the next task, the task count and the tuple of arguments."""
    next_index, count_pointer, arguments_pointer = (
        cgutils.gep_inbounds(builder, state_pointer, 0, i) for i in range(3)
    )
    task_count = builder.load(count_pointer)
    arguments = cgutils.unpack_tuple(builder, builder.load(arguments_pointer))
    thread_index = builder.sext(emit_call(builder, "omp_get_thread_num", cgutils.int32_t), cgutils.intp_t)
    loop_start = builder.append_basic_block()
    builder.branch(loop_start)
    builder.position_at_end(loop_start)
    task_index = builder.atomic_rmw("add", next_index, cgutils.intp_t(1), "monotonic")
    with builder.if_then(builder.icmp_signed("<", task_index, task_count)):
        emit_task(builder, [task_index, thread_index, *arguments])
        builder.branch(loop_start)


def _define_function(builder: ir.IRBuilder, function_type: ir.FunctionType) -> tuple[ir.Function, ir.IRBuilder]:
    function = ir.Function(builder.module, function_type, builder.module.get_unique_name("openmp_task"))
    function.linkage = "internal"
    return function, ir.IRBuilder(function.append_basic_block())
