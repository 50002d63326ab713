"""Triton's interpreter without three costs that change no result and take most of its time."""

from dataclasses import replace


def _by_name(function):
    known = {}

    def remembering(dtype):
        if dtype.name not in known:
            known[dtype.name] = function(dtype)
        return known[dtype.name]

    return remembering


def speed_up():
    from triton.runtime import interpreter

    # Every integer operation is repeated in 64 bits, for an assertion that is switched off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # Every operation builds a table of dtypes anew.
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)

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
