"""Replace one class's `forward` for a single layer, by giving that layer a class of its own.

A `NormPipe(Norm)` gets the method order `NormPipe*, NormPipe, Norm*, Norm`, where only `Norm*` has a new `forward`.
So the subclass's code still runs, and its `super().forward` reaches ours. The instance's state is not touched.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Protocol

import paddle

from normdispatch.nn.compiled import drop_leftover_forward, has_own_forward, is_compiled

LayerClass = type[paddle.nn.Layer]

_RECIPE = "_normdispatch_recipe"
set_class = vars(object)["__class__"].__set__
_patched_classes: dict[tuple[LayerClass, LayerClass, "Replacement"], LayerClass] = {}


class Replacement(Protocol):
    """A recipe for a `forward`. It must be hashable and picklable, since copies of the layer are rebuilt from it."""

    @property
    def description(self) -> str: ...

    def build_forward(self, base: LayerClass) -> Callable[..., Any]: ...

    def __hash__(self) -> int: ...


class ClassSwap:
    """A reversible change that gives `layer` a new `forward` in place of that of `base`, one of its classes."""

    def __init__(self, layer: paddle.nn.Layer, base: LayerClass, replacement: Replacement) -> None:
        self.description = replacement.description
        self._layer = layer
        self._patched_class = _patched_class(stock_class(layer), base, replacement)

    def is_applied(self) -> bool:
        return type(self._layer) is self._patched_class

    def apply(self) -> None:
        drop_leftover_forward(self._layer)
        set_class(self._layer, self._patched_class)

    def undo(self) -> None:
        if self.is_applied():  # otherwise a later change, such as a conversion, is in force
            drop_leftover_forward(self._layer)
            set_class(self._layer, stock_class(self._layer))


def earlier_swap(layer: paddle.nn.Layer, kind: type) -> ClassSwap | None:
    """The swap that `layer` already has, if its replacement is of this kind."""
    _, base, replacement = _recipe(layer)
    return ClassSwap(layer, base, replacement) if replacement and isinstance(replacement, kind) else None


def stock_class(layer: paddle.nn.Layer) -> LayerClass:
    """The class that `layer` had before it was patched."""
    return _recipe(layer)[0]


def _recipe(layer: paddle.nn.Layer) -> tuple[LayerClass, LayerClass, Replacement | None]:
    """The arguments that `_patched_class` made this layer's class from."""
    cls = type(layer)
    recipe: tuple[LayerClass, LayerClass, Replacement | None] = vars(cls).get(_RECIPE, (cls, cls, None))
    return recipe


def obstacle(layer: paddle.nn.Layer, base: LayerClass, calls_helpers: bool) -> str | None:
    """Why a new `forward` for `base` would be bypassed, or would change what the layer computes."""
    if is_compiled(layer):
        return "to_static has converted this layer's own forward; patch before converting"
    if has_own_forward(layer):
        return "forward was replaced on the instance; patch before replacing it"
    for name in () if calls_helpers else _helper_methods(base):
        if inspect.getattr_static(layer, name) is not inspect.getattr_static(base, name):
            return f"it overrides {base.__name__}.{name}, so its arithmetic may differ"
    classes = stock_class(layer).__mro__
    for cls in classes[: classes.index(base)]:
        if "forward" in vars(cls) and not {"super", "forward"} <= set(_names_used(vars(cls)["forward"])):
            return f"{cls.__name__}.forward does not call super().forward, so its arithmetic may differ"
    return None


def _helper_methods(base: LayerClass) -> Iterator[str]:
    """The methods that `base` adds to Layer. Its `forward` may call them, and ours would not."""
    for name in dir(base):
        member = inspect.getattr_static(base, name)
        if inspect.isroutine(member) and not hasattr(paddle.nn.Layer, name):
            yield name


def _names_used(function: object) -> Iterator[str]:
    """The global and attribute names in a function, and in the functions that it nests or wraps."""
    pending, seen = [function], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, CodeType):
            yield from item.co_names
            pending += (constant for constant in item.co_consts if isinstance(constant, CodeType))
        elif inspect.isfunction(item):
            pending.append(item.__code__)
            with contextlib.suppress(ValueError):  # a closure variable that is not yet bound
                pending += filter(inspect.isfunction, inspect.getclosurevars(item).nonlocals.values())
        elif hasattr(item, "__wrapped__"):
            pending.append(item.__wrapped__)


def _patched_class(stock: LayerClass, base: LayerClass, replacement: Replacement) -> LayerClass:
    recipe = (stock, base, replacement)
    return _patched_classes.get(recipe) or _patched_classes.setdefault(recipe, _make_class(*recipe))


def _make_class(stock: LayerClass, base: LayerClass, replacement: Replacement) -> LayerClass:
    namespace = {
        _RECIPE: (stock, base, replacement),
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": _reduce,
        # to_static rewrites `super()` as `super(self.__class__, self)`, which must not find the stock forward again.
        "__class__": property(lambda layer: stock, set_class),
    }
    if stock is base:
        return type(stock.__name__, (stock,), {**namespace, "forward": replacement.build_forward(base)})
    return type(stock.__name__, (stock, _patched_class(base, base, replacement)), namespace)


def _reduce(layer: paddle.nn.Layer, protocol: int) -> tuple[Any, ...]:
    """Pickle finds classes by name, and a patched class shares that of the stock one."""
    return _new_patched_layer, _recipe(layer), layer.__getstate__()


def _new_patched_layer(stock: LayerClass, base: LayerClass, replacement: Replacement) -> paddle.nn.Layer:
    return object.__new__(_patched_class(stock, base, replacement))
