"""Describe the exported interface as plain data, and say where one description breaks another."""

import dataclasses
import importlib
import inspect
import re
import typing

import typer.main

_SPECIAL = {"__call__", "__enter__", "__exit__", "__len__", "__iter__", "__contains__"}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def exported(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def describe(thing, constructed=True):
    """The parameters and public members of `thing`, and the members of the class it returns."""
    if inspect.isclass(thing):
        about = {"members": _members(thing)}
        if constructed:
            about["bases"] = [b.__name__ for b in thing.__mro__[1:] if not _ours(b)]
            if not getattr(thing, "_is_protocol", False) and inspect.isfunction(thing.__init__):
                about["parameters"] = _parameters(thing)
        return about
    if inspect.isroutine(thing):
        about = {"parameters": _parameters(thing)}
        if constructed and (result := _result_class(thing)):
            about["result"] = describe(result, constructed=False)
        return about
    return {"keys": list(thing)} if isinstance(thing, dict | tuple | list) else {}


def breaks(old, new):
    """What a program written against `old` could trip over in `new`."""
    for part in ("bases", "keys"):
        yield from (f"lost {x}" for x in old.get(part, ()) if x not in new.get(part, ()))
    if "parameters" in old:
        if "parameters" not in new:
            yield "cannot be called as it was"
        else:
            yield from _parameter_breaks(old["parameters"], new["parameters"])
    if "result" in old:
        yield from (f"result: {x}" for x in breaks(old["result"], new.get("result", {})))
    for name, member in old.get("members", {}).items():
        if name not in new.get("members", {}):
            yield f"lost {name}"
        elif "parameters" in new["members"][name] and "parameters" not in member:
            yield f"{name} became a method"
        else:
            yield from (f"{name}: {x}" for x in breaks(member, new["members"][name]))


def describe_commands():
    """Each command's arguments, by position, and its flags."""
    return dict(_commands("fl-naf", typer.main.get_command(exported("fl_naf.cli.main.app"))))


def command_breaks(old, new):
    """What a command line written against `old` could trip over in `new`."""
    for name, was in old.items():
        if name not in new:
            yield f"lost {name}"
            continue
        now = new[name]
        if was["switch"] != now["switch"] or was["many"] > now["many"]:
            yield f"{name} takes another number of values"
        if now["type"] not in (was["type"], "text"):
            yield f"{name} takes a {now['type']}"
        if was["default"] != "required" and now["default"] != was["default"]:
            yield f"the default of {name} is {now['default']}"
    for name in new.keys() - old.keys():
        if new[name]["default"] == "required":
            yield f"{name} is new and required"


def _commands(path, command):
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{path} {name}", inner)
    found = {}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for p in command.params:
        names = [f"argument {arguments.index(p)}"] if p in arguments else p.opts + p.secondary_opts
        kinds = {"int": "integer", "float": "float", "boo": "boolean"}
        for name in names:
            found[name] = {
                "type": kinds.get(p.type.name[:3], "text"),
                "switch": bool(getattr(p, "is_flag", False)),
                "many": bool(p.multiple or p.nargs != 1),
                "default": "required" if p.required else str(p.default),
            }
    yield path, found


def _parameter_breaks(old, new):
    by_name = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            if kind not in [other for _, other, _ in new]:
                yield f"lost *{name}"
        elif name not in by_name:
            yield f"lost the parameter {name}"
        else:
            place, new_kind, new_default = by_name[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"{name} became {new_kind}"
            elif kind in _POSITIONAL and place != index:
                yield f"{name} moved"
            if default not in ("required", new_default):
                yield f"the default of {name} is {new_default}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default == "required" and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def _parameters(function):
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else _default(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def _default(value):
    plain = isinstance(value, str | int | float | tuple | None)
    return repr(value) if plain else "an object"


def _ours(cls):
    return cls.__module__.partition(".")[0] in ("fl_naf", "typing", "abc")


def _members(cls):
    names = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for base in cls.__mro__:
        if base.__module__.startswith("fl_naf"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            assigned = re.findall(r"^\s*(self\.[\w., ]+)(?::.*)? = ", inspect.getsource(base), re.M)
            names |= {*re.findall(r"self\.(\w+)", " ".join(assigned))}
    members = {}
    for name in sorted(n for n in names if n in _SPECIAL or not n.startswith("_")):
        member = getattr(cls, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        members[name] = describe(member, constructed=False) if is_method else {}
    return members


def _result_class(function):
    hint = function.__annotations__.get("return")
    if isinstance(hint, str):
        hint = inspect.unwrap(function).__globals__.get(hint)
    if inspect.isclass(hint) and issubclass(hint, list):  # `Rows` is a `list[Row]`.
        (hint,) = hint.__orig_bases__
    for cls in (hint, *typing.get_args(hint)):
        if inspect.isclass(cls) and cls.__module__.startswith("fl_naf"):
            return cls
    return None
