"""Compilation and caching of the numba kernels of `embeddings` and `trials`."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any

from numba import njit, typeof
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import typeof_impl

type Function = Callable[..., Any]

_CPYTHON_PREFIX = "_ZN7cpython"  # of the mangled wrappers, which numba looks up by name


@dataclass(frozen=True)
class _InnerKernel:
    """A wrapper that prevents calls from Python, which would crash without a CPython wrapper."""

    kernel: Function


typeof_impl.register(_InnerKernel)(lambda inner, _: typeof(inner.kernel))


class _SelfContainedLibrary(JITCodeLibrary):
    """Machine code that calls only its own copies of the kernels that it links in.

    numba optimises a callee again inside each caller, which under fastmath can reorder its sums,
    and emits that copy as a weak symbol. The JIT linker binds all calls to the first copy loaded:
    the callee's own after compiling, a caller's after loading the cache. Internal linkage makes
    the last digits of a result independent of that order.
    """

    def _finalize_final_module(self) -> None:
        linkages = [
            (function, function.linkage)
            for function in self._final_module.functions
            if not function.is_declaration and not function.name.startswith(_CPYTHON_PREFIX)
        ]
        for function, _ in linkages:
            function.linkage = "internal"
        super()._finalize_final_module()  # emits the machine code
        for function, linkage in linkages:  # callers link in this module later
            function.linkage = linkage


class _SelfContainedCompiler(Compiler):
    def compile_extra(self, func: Function) -> Any:
        library = _SelfContainedLibrary(self.state.targetctx.codegen(), func.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        return super().compile_extra(func)


def compile_kernel(*, inner: bool = False, **options: Any) -> Callable[[Function], Function]:
    """Return a `numba.njit` decorator that caches machine code if a cache directory is writable.

    A kernel may call only kernels of its own package: `embeddings`, or one directly under `trials`,
    such as `trials.learners`. An `inner` kernel is callable only from other kernels, which link in
    its code. It has no wrapper and no cache, so it compiles faster.
    """
    options |= {"no_cpython_wrapper": inner, "no_cfunc_wrapper": True}
    options["pipeline_class"] = _SelfContainedCompiler

    def decorate(function: Function) -> Any:
        # numba validates a cached kernel against its own file only, so after an upgrade it would
        # run stale callees. The name selects the cache file, so add the package's digest to it.
        package = ".".join(function.__module__.split(".")[:-1][:2])
        function.__qualname__ += f"_{compute_source_digest(package)}"
        try:
            kernel = njit(cache=not inner, **options)(function)
        except RuntimeError:  # numba found no writable cache directory
            kernel = njit(**options)(function)
        return _InnerKernel(kernel) if inner else kernel

    return decorate


@cache
def compute_source_digest(package: str) -> str:
    """Return 8 hexadecimal digits of the SHA-256 of all Python files under `package`."""
    sources = sorted(_read_sources(resources.files(package)))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:8]


def _read_sources(directory: Traversable) -> Iterator[bytes]:
    for entry in directory.iterdir():
        if entry.is_dir():
            yield from _read_sources(entry)
        elif entry.name.endswith(".py"):
            yield entry.read_bytes()
