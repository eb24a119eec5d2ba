"""Patches to Triton's interpreter, for tests and smoke runs without a GPU. None changes a result."""

from collections.abc import Callable
from dataclasses import replace


def patch_interpreter(assign: Callable[[object, str, object], None] = setattr) -> None:
    """Skip two chores that take over half of its time, and let Triton 3.6 run loops under a new NumPy."""
    from triton.runtime import interpreter

    # It tests every integer operation for overflow, but reports one only in debug mode.
    builder = interpreter.interpreter_builder
    assign(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    # It patches `triton.language` again at every call of a jitted function. Once for each module in a launch is enough.
    launch, patch_language, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    assign(interpreter.GridExecutor, "__call__", launch_afresh)
    assign(interpreter, "_patch_lang", patch_once)

    # Triton 3.6 calls int() on an array of one element, which NumPy now refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())  # the scope restores the original

    assign(interpreter, "_patch_lang_tensor", patch_with_index)
