import os
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def fast_interpreter(monkeypatch):
    """Skip two steps of Triton's interpreter that take most of its time and have no effect.

    It computes overflow conditions that only debug mode asserts, and it patches `triton.language` at every
    device function call, although once per launch and module suffices. Its integer products
    also run in floating point here, which is exact and much faster in NumPy.
    """
    if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    builder, patched_modules = interpreter.interpreter_builder, set()
    create_dot = builder.create_dot
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_language_once(function):
        if (module := function.__globals__["__name__"]) not in patched_modules:
            patched_modules.add(module)
            return patch_language(function)

    def multiply_exactly(a, b, total, *options):
        if a.data.dtype != np.int8:
            return create_dot(a, b, total, *options)
        product = (a.data.astype(np.float64) @ b.data.astype(np.float64)).astype(np.int32)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    def launch_kernel(executor, *arguments, **options):
        patched_modules.clear()
        return launch(executor, *arguments, **options)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(builder, "create_dot", multiply_exactly)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_kernel)
