"""The public surface as plain data: signatures, command flags and the ops' schemas."""

import dataclasses
import inspect
import re

import torch
import typer

import sase_fast
from sase_fast import distributed, text
from sase_fast._cli import app


def _parameters(function):
    return [
        {
            "name": p.name,
            "kind": p.kind.name,
            "default": None if p.default is p.empty else _shown(p.default),
        }
        for p in inspect.signature(function).parameters.values()
    ]


def _shown(default):
    """A Settings may gain fields, so it is named and not spelled out."""
    return type(default).__name__ if dataclasses.is_dataclass(default) else repr(default)


def signatures():
    found = {}
    for module in (sase_fast, distributed, text):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(value) if callable(value) else []
            for member in vars(value) if inspect.isclass(value) else ():
                method = None if member.startswith("_") else getattr(value, member)
                if inspect.isroutine(method) and callable(method):  # a descriptor is not
                    found[f"{path}.{member}"] = _parameters(method)
    return found


def commands():
    return {
        name: [
            {
                "argument": p.param_type_name == "argument",
                "spellings": [*p.opts, *p.secondary_opts],
                "takes a value": not getattr(p, "is_flag", False),
                "required": p.required,
                "default": repr(p.default),
            }
            for p in command.params
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def schemas():
    """An exported program holds no backward op."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if "sase_fast::" in name]
    names = [name for name in names if not re.search(r"::pool\w*_backward", name)]
    ops = [getattr(torch.ops.sase_fast, name.partition("::")[2]) for name in sorted(names)]
    return {op.__name__: str(op.default._schema) for op in ops}


def describe():
    return {"signatures": signatures(), "commands": commands(), "schemas": schemas()}
