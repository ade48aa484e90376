"""A Numba compiler pipeline that omits the passes that kernels do not need, to compile faster."""

import copy
import operator
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding
from numba import extending
from numba.core import (
    codegen,
    compiler,
    compiler_machinery,
    ir,
    typed_passes,
    types,
    untyped_passes,
)

DEBUG = os.environ.get("SUFFICIT_JIT_DEBUG") == "1"
"""Compile with plain `numba.njit`, check every array index, and bypass the kernel cache."""

_numba: Any = extending
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _numba.intrinsic
_types: Any = types
_compiler: Any = compiler
_machinery: Any = compiler_machinery
_UNUSED_PASSES: set[type] = {untyped_passes.WithLifting, untyped_passes.InlineClosureLikes}
"""Kernels have no `with`, closures or comprehensions."""
_RELEASING_PASSES: set[type] = {typed_passes.IRLegalization}
"""These insert each variable's `del`, which only reference counting needs."""


class UnoptimizedLibrary(codegen.JITCodeLibrary):
    """LLVM IR that is linked into each calling kernel, and optimised there."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True


class _UncountedLibrary(UnoptimizedLibrary):
    """A kernel without reference counting, which needs only one optimisation pass."""

    def finalize(self) -> None:
        _link_unoptimized(self)
        codegen.JITCodeLibrary.finalize(self)  # type: ignore[no-untyped-call]

    def _optimize_final_module(self) -> None:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_interleaving = False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


class _RefcountedLibrary(codegen.JITCodeLibrary):
    """A kernel that may allocate."""

    def finalize(self) -> None:
        _link_unoptimized(self)
        super().finalize()  # type: ignore[no-untyped-call]


def _link_unoptimized(library: Any) -> None:
    """Link each `UnoptimizedLibrary` that `library` depends on into it, once."""
    pending, optimized, linked = library._linking_libraries, [], dict[Any, None]()
    for other in pending:
        if type(other) is not UnoptimizedLibrary:
            optimized.append(other)
        elif other not in linked:
            linked[other] = None
            pending += other._linking_libraries
            library._final_module.link_in(other._final_module, preserve=True)
    for other in linked:
        for function in other._final_module.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                library._final_module.get_function(function.name).linkage = "linkonce_odr"
    library._linking_libraries = optimized


def _make_extremum_intrinsic(comparison: Callable[[Any, Any], bool]) -> Any:
    """Return `min` or `max` with Python's semantics: the first argument wins ties and NaN."""

    def resolve(typing: Any, a: Any, b: Any) -> Any:
        numba_type = typing.unify_types(_types.unliteral(a), _types.unliteral(b))

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            compare = context.get_function(comparison, types.boolean(numba_type, numba_type))
            return builder.select(compare(builder, values[::-1]), values[1], values[0])

        return numba_type(numba_type, numba_type), lower

    return intrinsic(resolve)


def _resolve_int(_: Any, number: Any) -> Any:
    numba_type = _types.unliteral(number) if isinstance(number, types.Integer) else types.int64
    return numba_type(numba_type), lambda _context, _builder, _signature, values: values[0]


_INSTRUCTIONS: dict[tuple[Any, int], Any] = {
    (min, 2): _make_extremum_intrinsic(operator.lt),
    (max, 2): _make_extremum_intrinsic(operator.gt),
    (int, 1): intrinsic(_resolve_int),
}


@_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _DirectBuiltins(compiler_machinery.FunctionPass):
    """Replaces `min`, `max` and `int` by intrinsics. Numba compiles a function for each use."""

    _name = "sufficit_direct_builtins"

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for call in block.find_exprs("call"):
                [callee, *others] = state.func_ir._definitions[call.func.name]
                if isinstance(callee, ir.Global) and not others:
                    key = callee.value, len(call.args)
                    callee.value = _INSTRUCTIONS.get(key, callee.value)
        return True


def _is_operator(value: Any) -> bool:
    return getattr(value, "__module__", None) == operator.add.__module__


class _MemoizedOperator(types.Function):
    @cache  # noqa: B019 (there is one for each operator)
    def _resolve_signature(self, typing: Any, *argument_types: Any) -> Any:
        return super().get_call_type(typing, argument_types, {})

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        return self._resolve_signature(context, *args)


@cache
def _memoize_typing_context(typing: Any) -> Any:
    """Return a copy of the typing context that caches the signatures of operators."""

    def resolve_value_type(value: Any) -> Any:
        numba_type = typing.resolve_value_type(value)
        return _MemoizedOperator(numba_type.templates) if _is_operator(value) else numba_type

    @cache
    def resolve_operator_type(function: Any, *argument_types: Any) -> Any:
        return typing.resolve_function_type(function, argument_types, {})

    def resolve_function_type(function: Any, argument_types: Any, keywords: Any) -> Any:
        if _is_operator(function):
            return resolve_operator_type(function, *argument_types)
        return typing.resolve_function_type(function, argument_types, keywords)

    memoized = copy.copy(typing)
    memoized.resolve_value_type = resolve_value_type
    memoized.resolve_function_type = resolve_function_type
    return memoized


class KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        if state.library is None:
            library_class: Any = _RefcountedLibrary if state.flags.nrt else _UncountedLibrary
            state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
        manager = _compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        unused = _UNUSED_PASSES if state.flags.nrt else _UNUSED_PASSES | _RELEASING_PASSES
        manager.passes = [step for step in manager.passes if step[0] not in unused]
        if not (state.flags.nrt or state.flags.fastmath):  # an operator's code depends on these
            state.typingctx = state.targetctx.typing_context = _memoize_typing_context(
                state.typingctx
            )
        manager.add_pass_after(_DirectBuiltins, untyped_passes.IRProcessing)
        manager.finalize()
        return [manager]
