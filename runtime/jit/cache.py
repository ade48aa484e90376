"""The `kernel` decorator, and its cache of compiled code. Deadlines exclude compilation.

Importing this module imports Numba, so import kernel modules only when they are needed.
"""

import gc
import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import EnumType
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, cast, overload

import numba
from numba.core import caching, config, event
from numba.core.runtime.nrt import rtsys

from ..clock import clock
from .compiler import DEBUG, KernelCompiler

_PACKAGE = __name__.partition(".")[0]
_caching: Any = caching
_config: Any = config
_stamps: dict[str, str] = {}


@overload
def kernel[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def kernel[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile `function` with Numba on first use. `options` are passed to `numba.njit`.

    Kernels release the GIL and cannot receive Ctrl-C, so each needs a work limit. They may call
    kernels and subroutines, and read constants imported by name from their modules.
    """
    if function is None:
        return lambda function: kernel(function, **options)
    if DEBUG:
        return numba.njit(nogil=True, error_model="numpy", boundscheck=True)(function)
    defaults: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = cast(Any, numba.njit(pipeline_class=KernelCompiler, **defaults | options)(function))
    with suppress(RuntimeError):  # the function has no source file
        compiled._cache = _KernelCache(function)
    return compiled


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """The last resort when no cache directory is writable."""

    def ensure_cache_path(self) -> None:
        pass


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CacheImpl._locator_classes, _ReadOnlyLocator]  # noqa: RUF012


def _list_cache_directories(function: Any) -> list[str]:
    """Return the directories that Numba tries, in its order, whether or not they are writable."""
    locators = [_caching.UserProvidedCacheLocator] if _config.CACHE_DIR else []
    locators += [_caching.InTreeCacheLocator, _caching.UserWideCacheLocator]
    source_path = function.__code__.co_filename
    return [locator(function, source_path).get_cache_path() for locator in locators]


class _KernelCache(caching.FunctionCache):
    """Numba's cache, invalidated when a callee's source changes. It reads the cache directories
    that Numba skips as read-only, and ignores write errors.
    """

    _impl_class = _CacheImpl

    def __init__(self, function: Any) -> None:
        super().__init__(function)  # type: ignore[no-untyped-call]
        read_only = _list_cache_directories(function)
        if not isinstance(self._impl.locator, _ReadOnlyLocator):
            read_only = list(takewhile(lambda path: path != self._cache_path, read_only))
        key = self._impl.filename_base, compute_source_stamp(function)
        fallbacks = [_CacheFiles(path, *key, []) for path in read_only]
        self._cache_file = _CacheFiles(self._cache_path, *key, fallbacks)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Skip Numba's refresh of the target context, whose imports only compilation needs."""
        with clock.paused():
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


class _CacheFiles(caching.IndexDataCacheFile):
    """Cache files that record their source stamp and signature. A damaged file is a cache miss.

    Numba reuses file names and writes its index first. After a full disk, or while another
    process compiles, the index can therefore refer to the code of another version or signature.
    """

    def __init__(self, path: str, name: str, stamp: str, fallbacks: list[_CacheFiles]) -> None:
        super().__init__(path, name, stamp)  # type: ignore[no-untyped-call]
        self._fallbacks = fallbacks

    def save(self, key: Any, data: Any) -> None:
        super().save(key, ((self._version, self._source_stamp, key), data))  # type: ignore[no-untyped-call]

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # unpickling can raise anything
            label, data = super().load(key)  # type: ignore[no-untyped-call]
            if label == (self._version, self._source_stamp, key):
                return data
        return next(filter(None, (files.load(key) for files in self._fallbacks)), None)

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()  # type: ignore[no-untyped-call]
        return {}


def compute_source_stamp(function: Any) -> str:
    """Return a hash of the module of `function`, the kernel modules it imports, and `jit`."""
    module = function.__module__
    if module not in _stamps:
        imported_modules = {
            getattr(value, "__module__", "") for value in function.__globals__.values()
        }
        digest = hashlib.sha256(Path(function.__code__.co_filename).read_bytes())
        digest.update(_read_runtime_sources())
        for name in sorted(imported_modules & _stamps.keys()):
            digest.update(_stamps[name].encode())
        for value in function.__globals__.values():
            if isinstance(value, EnumType):
                digest.update(repr(value.__members__).encode())
        _stamps[module] = digest.hexdigest()
    return _stamps[module]


@cache
def _read_runtime_sources() -> bytes:
    """An upgrade keeps the cache files, and may change only how kernels are compiled."""
    return b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))


class _CompileListener(event.Listener):
    """Pauses the deadline clock and the garbage collector while a kernel is compiled."""

    announced = False
    gc_was_enabled: ClassVar[list[bool]] = []
    """One entry for each nested compilation."""

    def on_start(self, compile_event: Any) -> None:
        if not self._is_package_kernel(compile_event):
            return
        clock.pause()
        self.gc_was_enabled.append(gc.isenabled())
        gc.disable()
        if not self.announced and sys.stderr is not None and sys.stderr.isatty():
            self.announced = True
            print("sufficit: compiling a search kernel, once per install...", file=sys.stderr)

    def on_end(self, compile_event: Any) -> None:
        if self._is_package_kernel(compile_event):
            if self.gc_was_enabled.pop():
                gc.collect(0)
                gc.enable()
            clock.resume()

    @staticmethod
    def _is_package_kernel(compile_event: Any) -> bool:
        return str(compile_event.data["dispatcher"].py_func.__module__).startswith(_PACKAGE)


event.register("numba:compile", _CompileListener())  # type: ignore[no-untyped-call]
