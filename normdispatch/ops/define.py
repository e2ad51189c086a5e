"""Declaring an op with a decorated function: `op` for users, and `define`, which also takes the built-in overrides."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from inspect import Parameter
from typing import Any, TypeVar, cast

from paddle import Tensor

from normdispatch._paddle.devices import host_place
from normdispatch._paddle.tracing import hidden_from_tracers
from normdispatch.autograd.copies import transfer
from normdispatch.dispatch.contract import PREPARE, STATE
from normdispatch.dispatch.op import Backward, Checks, Fallbacks, Function, Op, Signature
from normdispatch.dispatch.plan import dispatch
from normdispatch.dispatch.registry import add_op
from normdispatch.ops.generic.examples import checked_examples, suite_of
from normdispatch.ops.generic.function import PlainFunction
from normdispatch.ops.generic.reference import Reference

Decorated = TypeVar("Decorated", bound=Function)

_OP_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]*")


def op(name: str, *, examples: Any = (), independent_rows: Iterable[str] = ()) -> Callable[[Decorated], Decorated]:
    """Make a function of stock Paddle ops into an op, which plugins can serve and whose results are guarded.

    Its positional parameters are tensors, and its keyword-only ones are options. It returns a tensor or a tuple.

    Args:
        name: What kernels and settings call it, such as "acme.rotary".
        examples: Calls for `check_backend`, `check` and `report`. Each is a dict of shapes and options by parameter,
            or a function that returns the arguments.
        independent_rows: The tensors whose rows, along the last axis, each give one row of every result. They may
            broadcast against each other. The guard then checks a sample of rows, and not the whole call.
    """
    if not isinstance(name, str):
        raise TypeError(f'name must be text, as in @op("acme.rotary"), not {type(name).__name__}')
    if not _OP_NAME.fullmatch(name := name.strip().lower()):
        raise ValueError(f"name must be made of letters, digits, '_', '.' and '-', not {name!r}")
    rows = (independent_rows,) if isinstance(independent_rows, str) else independent_rows
    if not isinstance(rows, Iterable):
        raise TypeError(f"independent_rows takes the names of tensors, not {rows!r}")

    def decorate(function: Decorated) -> Decorated:
        signature = _checked_signature(function)
        tensors = tuple(name for name, it in signature.parameters.items() if it.kind != Parameter.KEYWORD_ONLY)
        listed = checked_examples(examples, signature)
        defined = define(
            name,
            tensors=tensors,
            independent_rows=tuple(rows),
            examples=functools.cache(lambda: suite_of(name, public, plain, listed, signature)) if listed else None,
        )(function)
        public, plain = _public_function(defined, function, signature), PlainFunction(name, function, tensors)
        return cast(Decorated, public)

    return decorate


def define(
    name: str,
    *,
    tensors: tuple[str, ...] | None = None,
    features: Iterable[str] = (),
    independent_rows: tuple[str, ...] = (),
    independent_axis: Mapping[str, int] | None = None,
    backward: Backward | None = Backward(),  # noqa: B008
    **overrides: Any,
) -> Callable[[Function], Op]:
    """Register the decorated function, which has a kernel's signature, as an op. `overrides` are fields of Op's groups.

    The tensors are by default the parameters that are annotated as such. Each parameter with a default is a feature.
    `independent_axis` names, for each tensor, an axis along which a check may run the function on a few places.
    An op that overrides `describe` sees to half types itself, and gives zeros for empty tensors.
    """

    def decorate(function: Function) -> Op:
        parameters = inspect.signature(function).parameters
        inputs = tensors or tuple(name for name, it in parameters.items() if "Tensor" in str(it.annotation))
        keywords = {n: it.default for n, it in parameters.items() if it.default is not it.empty or _is_option(it)}
        positional = tuple(name for name in parameters if name not in keywords)
        if unknown := [row for row in independent_rows if row not in inputs]:
            raise ValueError(f"independent_rows: {unknown[0]!r} is not one of the tensors {', '.join(inputs)}")
        plain = PlainFunction(
            name, function, inputs, len(positional), keywords, independent_rows, independent_axis or {}
        )
        reference, is_plain = Reference(plain), "describe" not in overrides
        on_device, on_host = (plain.on_device, plain.on_host) if is_plain else (function, _on_host(function))
        explicit = backward and backward.function
        origin = f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"
        given: dict[str, Any] = {
            "function": on_device,
            "on_host": on_host,
            "inputs": inputs,
            "required": tuple(n for n in positional if tensors or parameters[n].annotation == "Tensor"),
            "positional": positional,
            "defaults": keywords,
            "features": frozenset({*map(str.lower, keywords), *features, *["mixed_dtypes"] * is_plain}),
            "describe": plain.describe,
            "find_outputs": (lambda call, given: plain.outputs(given, plain.options_of(call))) if is_plain else None,
            "call_class": plain.call_class,
            "sample": reference.sample_forward,
            "composed_backward": explicit or (backward and plain.backward_of(on_device)),
            "host_backward": _on_host(explicit) if explicit else backward and plain.backward_of(on_host),
            "zeros_when_empty": not is_plain,
        } | overrides
        groups: list[Any] = [
            group(**{it.name: given.pop(it.name) for it in fields(group) if it.name in given})
            for group in (Signature, Checks, Fallbacks)
        ]
        sampled = backward and replace(backward, sample=backward.sample or reference.sample_backward)
        add_op(defined := Op(name, origin, groups[0], groups[1], groups[2], sampled, **given))
        return defined

    return decorate


def _is_option(parameter: Parameter) -> bool:
    return parameter.kind == Parameter.KEYWORD_ONLY


def _on_host(function: Function) -> Function:
    def moved(value: Any, place: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(moved(item, place) for item in value)
        return transfer(value, place) if isinstance(value, Tensor) else value

    def run(*arguments: Any, **keywords: Any) -> Any:
        host = host_place()
        result = function(*moved(arguments, host), **{name: moved(value, host) for name, value in keywords.items()})
        return moved(result, arguments[0].place)

    return run


def _checked_signature(function: Function) -> inspect.Signature:
    """Positional-only parameters are made ordinary ones, since cases pass every argument by name."""
    if not callable(function):
        raise TypeError(f"op decorates a function, not {type(function).__name__}")
    parameters = list(inspect.signature(function).parameters.values())
    for it in parameters:
        if it.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            raise TypeError(f"an op must name each of its parameters, so it cannot take {it}")
        if not _is_option(it) and it.default is not it.empty and it.default is not None:
            raise TypeError(f"{it.name} is positional, and so a tensor. To make it an option, put it after a `*`")
        if it.name.lower() in (PREPARE, STATE, "mixed_dtypes") and (_is_option(it) or it.default is None):
            raise ValueError(f"{it.name} is a feature of every op, so no option or optional tensor can have that name")
    if not parameters or _is_option(parameters[0]) or parameters[0].default is None:
        raise TypeError("an op's first parameter must be a tensor that is not optional")
    return inspect.Signature([it.replace(kind=max(it.kind, Parameter.POSITIONAL_OR_KEYWORD)) for it in parameters])


def _public_function(defined: Op, function: Function, signature: inspect.Signature) -> Function:
    names, count = defined.signature.inputs, len(defined.signature.inputs)
    options = {name: default for name, default in defined.signature.defaults.items() if name not in names}
    needed = {name for name, default in options.items() if default is Parameter.empty}

    def call(*arguments: Any, **keywords: Any) -> Any:
        # Binding by the signature costs more than the rest of a cached call.
        if len(arguments) != count or not needed <= keywords.keys() <= options.keys():
            given = signature.bind(*arguments, **keywords).arguments
            arguments, keywords = tuple(given.pop(name, None) for name in names), given
        # The type is part of the key, because 1, 1.0 and True are equal but may mean different things.
        return dispatch(defined, arguments, tuple([(name, type(it), _frozen(it)) for name, it in keywords.items()]))

    return functools.wraps(function)(hidden_from_tracers(call))


def _frozen(value: Any) -> Any:
    """A list of axes is an ordinary option, but a plan's key must be hashable."""
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value
