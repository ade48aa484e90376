"""The `subroutine` decorator, for functions that only kernels call.

Numba optimises a function and generates its machine code, and repeats both inside each caller. A
subroutine is only lowered to LLVM IR, which the outermost kernel optimises once.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, cast

from numba import extending
from numba.core import compiler, registry, types

from .cache import compute_source_stamp, kernel
from .compiler import DEBUG, KernelCompiler, UnoptimizedLibrary

_numba: Any = extending
_compiler: Any = compiler


def subroutine[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels. It takes positional arguments and cannot allocate.

    Code under `if argument is not None` is not compiled for callers that pass `None`.
    """
    if DEBUG:
        return kernel(function)
    compute_source_stamp(function)

    @cache
    def translate(argument_types: tuple[Any, ...]) -> Any:
        target: Any = registry.cpu_target
        flags = _compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.nrt, flags.error_model = False, "numpy"
        flags.no_rewrites = types.none not in argument_types  # they remove dead branches
        library = UnoptimizedLibrary(target.target_context.codegen(), function.__qualname__)  # type: ignore[no-untyped-call]
        contexts = target.typing_context, target.target_context
        return _compiler.compile_extra(
            *contexts, function, argument_types, None, flags, {}, library, KernelCompiler
        )

    @wraps(function)
    def resolve(_: Any, *argument_types: Any) -> Any:
        result = translate(argument_types)

        def emit_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, signature, values)

        return result.signature, emit_call

    signature = inspect.signature(function)
    context = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    resolve.__signature__ = signature.replace(parameters=[context, *signature.parameters.values()])  # type: ignore[attr-defined]
    return cast(F, _numba.intrinsic(resolve))
