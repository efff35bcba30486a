"""A Griffe extension that lets mkdocstrings document each public name where users import it.

The framework packages export bound methods, wrapped functions and star imports, which Griffe sees
as plain attributes or imports. This extension replaces each with a copy of the function or class
behind it. It only reads the sources, so the manual builds without the frameworks or the runtime.
"""

from typing import Any

import griffe
from griffe import Alias, Attribute, Class, Function, Module, Object

_LOGGER = griffe.get_logger(__name__)
_KERAS_BACKEND = "roundel.keras._loader.backend"  # Chosen at run time. TensorFlow's is documented.


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: Module, **kwargs: Any) -> None:
        # Resolve every name before replacing any, because modules re-export each other's names.
        copies = [
            (module, _copy(name, _resolve(member)))
            for module in _public_modules(pkg)
            for name, member in module.members.items()
            if _is_exported(module, name) and not member.is_module
        ]
        for module, copy in copies:
            module.set_member(copy.name, copy)
            if not copy.is_attribute and not copy.docstring:
                _LOGGER.warning("%s has no docstring", copy.path)


def _public_modules(module: Module) -> list[Module]:
    children = [each for each in module.members.values() if isinstance(each, Module)]
    public = [each for each in children if not each.name.startswith("_")]
    return [module, *(each for child in public for each in _public_modules(child))]


def _is_exported(module: Module, name: str) -> bool:
    if module.exports is not None:
        return name in module.exports
    member = module.members[name]
    is_foreign = isinstance(member, Alias) and not member.target_path.startswith("roundel.")
    # A star import also passes on the name that `from __future__ import annotations` binds.
    return not name.startswith("_") and not is_foreign and name != "annotations"


def _resolve(member: Object | Alias) -> Object:
    """Follows imports and assignments to the function, class or constant that they refer to."""
    target = member.final_target if isinstance(member, Alias) else member
    if target.path == _KERAS_BACKEND:
        return _resolve(target.package["keras._on_tensorflow"])
    if not isinstance(target, Attribute) or target.docstring or target.parent is None:
        return target
    return _evaluate(target.value, target.parent) or target


def _evaluate(value: object, scope: Object | Alias) -> Object | None:
    if isinstance(value, griffe.ExprName) and value.name in scope.all_members:
        return _resolve(scope.all_members[value.name])
    if isinstance(value, griffe.ExprAttribute):
        found = _evaluate(value.first, scope)
        for part in value.values[1:]:
            found = None if found is None else _evaluate(part, found)
        return found
    if isinstance(value, griffe.ExprCall) and (callee := _evaluate(value.function, scope)):
        # An instance stands for its class. Any other call is a decorator of its argument.
        return callee if callee.is_class else _evaluate(value.arguments[0], scope)
    return None


def _copy(name: str, source: Object) -> Object:
    copy: Object
    if isinstance(source, Function):
        parameters = [_copy_parameter(each) for each in source.parameters if each.name != "self"]
        copy = Function(name, parameters=griffe.Parameters(*parameters), returns=source.returns)
    elif isinstance(source, Class):
        copy = Class(name, bases=[base for base in source.bases if str(base).endswith("Error")])
        for member in source.members.values():
            if _is_documented_member(member):
                copy.set_member(member.name, _copy(member.name, _resolve(member)))
        # A lower-case name, such as `store`, is an instance, which users do not construct.
        if name[0].isupper() and "__init__" in source.all_members:
            copy.set_member("__init__", _copy("__init__", _resolve(source.all_members["__init__"])))
    else:
        copy = Attribute(name)
    if text := source.docstring:
        copy.docstring = griffe.Docstring(
            text.value, parent=copy, parser=text.parser, parser_options=text.parser_options
        )
    copy.public = name != "__init__"
    return copy


def _is_documented_member(member: Object | Alias) -> bool:
    """Leaves out undocumented overrides of a framework's methods, such as `on_epoch_end`."""
    is_constant = "class-attribute" in member.labels
    return not member.name.startswith("_") and (is_constant or member.has_docstring)


def _copy_parameter(parameter: griffe.Parameter) -> griffe.Parameter:
    default = parameter.default
    if isinstance(default, griffe.ExprName | griffe.ExprAttribute):
        default = default.canonical_name  # `Average` for `_native.Average`.
    return griffe.Parameter(parameter.name, kind=parameter.kind, default=default)
