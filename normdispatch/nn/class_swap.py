"""Replace one class's `forward` for a single layer, by giving that layer a class of its own.

A `NormPipe(Norm)` gets the method order `NormPipe*, NormPipe, Norm*, Norm`, where only `Norm*` has a new `forward`.
So the subclass's code still runs, and its `super().forward` reaches ours. The instance's state is not touched.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import paddle

from normdispatch.nn.compiled import drop_leftover_forward, has_own_forward, is_compiled
from normdispatch.nn.reach import reach

LayerClass = type[paddle.nn.Layer]
# This is all that a pickle keeps of a replacement: a kind, and options that are plain values. Neither may change.
Recipe = tuple[str, dict[str, Any]]

_ORIGIN = "_normdispatch_origin"
_set_class = vars(object)["__class__"].__set__
_patched_classes: dict[tuple[object, ...], LayerClass] = {}


class Replacement(Protocol):
    """A replacement builds a `forward`."""

    @property
    def recipe(self) -> Recipe: ...

    @property
    def description(self) -> str: ...

    def build_forward(self, base: LayerClass) -> Callable[..., Any]: ...

    def __hash__(self) -> int: ...


# For each kind of recipe, this makes the replacement from the class and the options. None leaves the class as it is.
BUILDERS: dict[str, Callable[..., Replacement | None]] = {}


class ClassSwap:
    """A reversible change that gives `layer` a new `forward` in place of that of `base`, one of its classes."""

    def __init__(self, layer: paddle.nn.Layer, base: LayerClass, replacement: Replacement) -> None:
        self.description = replacement.description
        self._layer = layer
        self._patched_class = _patched_class(stock_class(layer), base, replacement)

    def is_applied(self) -> bool:
        return type(self._layer) is self._patched_class

    def apply(self) -> None:
        set_class(self._layer, self._patched_class)

    def undo(self) -> None:
        if self.is_applied():  # Otherwise a later change, such as a conversion, is in force.
            set_class(self._layer, stock_class(self._layer))


def set_class(layer: paddle.nn.Layer, cls: LayerClass) -> None:
    drop_leftover_forward(layer)
    _set_class(layer, cls)


def earlier_swap(layer: paddle.nn.Layer) -> ClassSwap | None:
    _, base, replacement = _origin(layer)
    return ClassSwap(layer, base, replacement) if replacement else None


def stock_class(layer: object) -> LayerClass:
    """Return the class that `layer` had before it was patched."""
    return _origin(layer)[0]


def _origin(layer: Any) -> tuple[LayerClass, LayerClass, Replacement | None]:
    """Return the arguments that `_patched_class` made this layer's class from."""
    cls = type(layer)
    origin: tuple[LayerClass, LayerClass, Replacement | None] = vars(cls).get(_ORIGIN, (cls, cls, None))
    return origin


def reason_not_to_swap(layer: paddle.nn.Layer, base: LayerClass, calls_helpers: bool) -> str | None:
    """Return why a new `forward` for `base` would be bypassed, or would change what the layer computes.

    `calls_helpers` says that the new `forward` calls the layer's other methods as the stock one does.
    """
    if is_compiled(layer):
        return "to_static has converted this layer's own forward; patch before converting"
    if has_own_forward(layer):
        return "forward was replaced on the instance; patch before replacing it"
    for name in () if calls_helpers else _helper_methods(base):
        if inspect.getattr_static(layer, name) is not inspect.getattr_static(base, name):
            return f"it overrides {base.__name__}.{name}, so its arithmetic may differ"
    classes = stock_class(layer).__mro__
    for cls in classes[: classes.index(base)]:
        if "forward" in vars(cls) and not {"super", "forward"} <= reach(vars(cls)["forward"]).names:
            return f"{cls.__name__}.forward does not call super().forward, so its arithmetic may differ"
    return None


def _helper_methods(base: LayerClass) -> Iterator[str]:
    """Yield the methods that `base` adds to Layer. Its `forward` may call them, and ours would not."""
    for name in dir(base):
        member = inspect.getattr_static(base, name)
        if inspect.isroutine(member) and not hasattr(paddle.nn.Layer, name):
            yield name


def _patched_class(stock: LayerClass, base: LayerClass, replacement: Replacement) -> LayerClass:
    key = stock, base, replacement, base.forward
    return _patched_classes.get(key) or _patched_classes.setdefault(key, _make_class(stock, base, replacement))


def _make_class(stock: LayerClass, base: LayerClass, replacement: Replacement) -> LayerClass:
    namespace = {
        _ORIGIN: (stock, base, replacement),
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": _reduce,
        # to_static rewrites `super()` as `super(self.__class__, self)`, which must not find the stock forward again.
        "__class__": property(lambda layer: stock, _set_class),
    }
    if stock is base:
        bases, namespace["forward"] = [stock], _as_method(replacement.build_forward(base))
    else:
        bases = [stock, _patched_class(base, base, replacement)]
    if any("__init_subclass__" in vars(cls) for cls in stock.__mro__[:-1]):
        # Such a hook may need arguments, or would put our class into the library's registry.
        bases.insert(0, type("WithoutSubclassHook", (_layout_of(stock),), {"__init_subclass__": lambda cls: None}))
    patched: LayerClass = _metaclass(*dict.fromkeys(map(type, bases)))(stock.__name__, tuple(bases), namespace)
    return patched


def _layout_of(cls: type) -> type:
    """Return the base that gives it a `__dict__`. An instance can change only to a class that has the same."""
    return _layout_of(cls.__base__) if cls.__base__ and cls.__base__.__dictoffset__ else cls


def _as_method(forward: Callable[..., Any]) -> Callable[..., Any]:
    """to_static knows the instance among the parameters only by the name `self`."""
    signature = inspect.signature(forward)
    first, *others = signature.parameters.values()
    if first.name != "self" and first.kind is not first.VAR_POSITIONAL:
        vars(forward)["__signature__"] = signature.replace(parameters=[first.replace(name="self"), *others])
    return forward


class _EqualToStock(type):
    """Tools such as `paddle.flops` look `type(layer)` up in a table, where a patched class must find its stock row."""

    def __eq__(cls, other: object) -> bool:
        return _unpatched(cls) is _unpatched(other) if isinstance(other, type) else NotImplemented

    def __hash__(cls) -> int:
        return type.__hash__(_unpatched(cls))

    def __setattr__(cls, name: str, value: object) -> None:
        """A layer that writes to `type(self)` means its own class. ABCMeta's notes are about ours."""
        is_ours = _unpatched(cls) is cls or name.startswith(("__", "_abc"))
        type.__setattr__(cls if is_ours else _unpatched(cls), name, value)


def _unpatched(cls: type) -> type:
    return vars(cls)[_ORIGIN][0] if _ORIGIN in vars(cls) else cls


@functools.cache
def _metaclass(*of_bases: type) -> type:
    """A library's class may have a metaclass of its own, which ours has to extend."""
    needed = dict.fromkeys([*of_bases, _EqualToStock])
    bases = tuple(it for it in needed if not any(other is not it and issubclass(other, it) for other in needed))
    return bases[0] if len(bases) == 1 else type(_EqualToStock.__name__, bases, {})


def _reduce(layer: paddle.nn.Layer, protocol: int) -> Any:
    """Pickle finds a class by its name, which would give the stock class. So it stores how to rebuild ours."""
    stock, base, replacement = _origin(layer)
    assert replacement is not None
    if any({"__reduce__", "__reduce_ex__"} & vars(it).keys() for it in stock.__mro__[:-1]):
        return inspect.getattr_static(stock, "__reduce_ex__")(layer, protocol)  # The class says how to rebuild itself.
    return restore_layer, (stock, base, *replacement.recipe), layer.__getstate__()


def restore_layer(stock: LayerClass, base: LayerClass, kind: str, options: dict[str, Any]) -> paddle.nn.Layer:
    """Make an empty patched layer, for pickle to fill. Pickles name this function, and nothing else of ours."""
    if kind not in BUILDERS:
        raise ValueError(f"this {stock.__name__} was patched by a later normdispatch, as {kind!r}; upgrade to load it")
    replacement = BUILDERS[kind](base, **options)
    return object.__new__(stock if replacement is None else _patched_class(stock, base, replacement))


restore_layer.__module__ = "normdispatch"


def _new_patched_layer(stock: LayerClass, base: LayerClass, stored: Any) -> paddle.nn.Layer:
    """Pickles of 0.1.0 and 0.2.0 name this function. `stored` is from models/migration.py, or is a batch norm's."""
    return restore_layer(stock, base, *(stored.recipe_for(base) if hasattr(stored, "recipe_for") else stored.recipe))
