"""Triton's interpreter without two costs that change no result and take most of its time."""

from dataclasses import replace


def speed_up():
    from triton.runtime import interpreter

    # Every integer operation is repeated in 64 bits, for an assertion that is switched off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # Every call of a device function patches the whole language again; once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if (package := function.__module__.partition(".")[0]) not in patched:
            patched.add(package)
            return patch(function)

    def launch_afresh(*args, **options):
        patched.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
