"""A substitution: a stock callee, our function, and a way to try them side by side."""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from operator import getitem
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle import avx512
from normdispatch._paddle.devices import default_place, device_at, host_place
from normdispatch._paddle.engine import run_nested_backward, saved_tensor_hooks_active
from normdispatch._paddle.tensors import from_values, tensor_dtype
from normdispatch._paddle.tracing import eagerly
from normdispatch.dispatch.contract import COMPOSED, HOST, Kernel
from normdispatch.dispatch.plan import Plan
from normdispatch.dispatch.settings import scoped
from normdispatch.dtypes import Array, widen
from normdispatch.errors import SettingError, UnallocatedTensorError, describe_exception
from normdispatch.models.deferred import Deferred, computed, current, evaluate
from normdispatch.nn.reach import is_followed, reach
from normdispatch.verify.notices import warn_once
from normdispatch.verify.statistics import Tally
from normdispatch.verify.tolerances import tolerance

Function = Callable[..., Any]
_PLAIN = frozenset({bool, int, float, str, type(None)})
_VALUES: tuple[Any, ...] = (*_PLAIN, Number, np.generic, Enum, FunctionType, type(paddle.float32))
_Parameter = paddle.base.framework.EagerParamBase
_MOST_VERDICTS = 4096
_DEPTH = 4  # A setting lies at most this many attributes away from an argument.
# A trial swaps the process's warning filters, and two that overlapped would put back each other's.
_ONE_TRIAL_AT_A_TIME = threading.RLock()


class Sample(NamedTuple):
    """A small call on the CPU."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    must_run: bool = True  # A CPU lacks the stock kernels of some dtypes.
    has_gradient: bool = True
    allowed: float = tolerance("float32").guard  # A result in a half type gets that type's.


class UnfitError(Exception):
    """The layer or the call is not what a substitution was written for. The message says how."""


class Verdict(NamedTuple):
    objection: str = ""
    has_run: bool = True  # It is False if the stock code needs what a CPU lacks.


_PASSED = Verdict()


class _Reads(NamedTuple):
    names: frozenset[str]  # The stock code may read these attributes of its arguments.
    shared: tuple[list[Any], list[str]]  # It reads these names in its module, its classes and their objects.


@dataclass(frozen=True, eq=False)
class Substitution:
    """`function` takes the stock callee's arguments, and returns NotImplemented for a call that it leaves alone."""

    callee: str  # "module.function", or "paddle.name" for Paddle's function, method or operator
    function: Function
    # It takes the real call, and yields small ones like it. Their values are made up, since real ones hide faults, as
    # a weight of ones does. Only Paddle's steps, whose meaning we know, and declared corrections have none.
    samples: Callable[..., Iterable[Sample]] | None = None
    corrects: str = ""  # This declares the fault of the stock code that it does not copy.
    is_a_step: bool = False  # It applies only if an argument is deferred.
    by_name: bool = False  # The function gets each argument by the stock name, with the stock default.
    takes_stock: bool = False  # The function gets the stock callee first.
    reference: Callable[[Function], Function] = lambda stock: stock  # It makes the stock code fit to run on a CPU.
    distrust: Callable[[Function], str] = lambda stock: ""  # It says why stock code that cannot be tried must run.
    variant: Callable[..., Hashable] | None = None  # It gives what else of a call needs a trial of its own.
    # It says that our tests cover this stock code under every setting, so that one trial will do.
    is_known: Callable[[Function], bool] = lambda stock: False
    _verdicts: dict[Hashable, Verdict] = field(default_factory=dict, init=False)
    _reads: dict[Hashable, _Reads] = field(default_factory=dict, init=False)

    def apply(self, stock: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Return our result, or NotImplemented if the stock callee must run."""
        verdict = _PASSED
        try:
            if self.samples is not None:
                if keywords or self.by_name:
                    arguments, keywords = self._bound(stock, arguments, keywords)
                verdict = self._verdict(stock, arguments, keywords)
                if verdict is not _PASSED and (objection := self._objection(stock, verdict)):
                    name = stock.__qualname__
                    warn_once((name, objection), f"{name} runs its stock code, because {objection}")
                    return NotImplemented
            return (
                self.function(stock, *arguments, **keywords)
                if self.takes_stock
                else self.function(*arguments, **keywords)
            )
        except (TypeError, ValueError) as error:
            # Our ops check their arguments first, and the stock code may take more than they do.
            if not verdict.has_run or isinstance(error, SettingError | UnallocatedTensorError):
                raise
            return NotImplemented

    def objection(self, stock: Function, *arguments: Any) -> str:
        """Return why ours would not take this call."""
        return self._objection(stock, self._verdict(stock, arguments, {}))

    def _objection(self, stock: Function, verdict: Verdict) -> str:
        if verdict.has_run:
            return verdict.objection
        return (
            distrust := self.distrust(stock)
        ) and f"it cannot be tried on the CPU ({verdict.objection}), and {distrust}"

    def _verdict(self, stock: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Verdict:
        """There is a trial for each value of the settings that the stock code reads."""
        if (verdict := self._verdicts.get(stock)) is not None:
            return verdict
        values = (*arguments, *keywords.values())
        if (reads := self._reads.get(owned := (stock, id(type(values[0]))))) is None:
            reads = self._reads[owned] = _reads_of(stock, values)
        settings = [it if type(it) in _PLAIN else _setting(it, reads.names) for it in values]
        variant = self.variant and self.variant(*arguments, **keywords)
        key = owned, variant, *keywords, *settings, *map(getitem, *reads.shared)
        if (verdict := self._verdicts.get(key)) is None:
            if len(self._verdicts) > _MOST_VERDICTS:
                self._verdicts.clear()
            verdict = self._trial(stock, arguments, keywords)
            self._verdicts[stock if verdict is _PASSED and self.is_known(stock) else key] = verdict
        return verdict

    def _bound(self, stock: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        if self.by_name:
            names, defaults = _parameters(stock)
            return (), defaults | dict(zip(names[: len(arguments)], arguments, strict=True)) | keywords
        try:
            (bound := inspect.signature(stock).bind(*arguments, **keywords)).apply_defaults()
        except TypeError:  # Ours may take a keyword of another release.
            return arguments, keywords
        return bound.args, bound.kwargs

    def _trial(self, stock: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Verdict:
        assert self.samples is not None
        ours = functools.partial(self.function, *[stock] * self.takes_stock)
        with on_host_without_trace():
            try:
                # Each side gets inputs of its own, since the stock code may write to them.
                for theirs, own in zip(*(self.samples(stock, *arguments, **keywords) for _ in range(2)), strict=True):
                    try:
                        expected = _results(self.reference(stock), theirs)
                    except Exception as error:  # Stock code may need any kernel or package.
                        if theirs.must_run:
                            return Verdict(describe_exception(error)[:120], has_run=False)
                        continue
                    if difference := _difference(expected, _results(ours, own), own.allowed):
                        return Verdict(f"on a trial input it gave {difference} than ours")
            except UnfitError as error:
                return Verdict(str(error))
            except Exception as error:
                return Verdict(f"it takes other arguments or lacks what ours reads ({describe_exception(error)})")
        return _PASSED


def made_up(*shape: int, seed: int = 0, dtype: str = "float32", scale: Any = 3.0, mean: float = 0.0) -> Tensor:
    """The values are large enough that a cap on attention's scores would show."""
    values = np.random.default_rng([seed, *shape]).normal(mean, size=shape) * scale
    tensor = from_values(values, dtype, host_place())
    tensor.stop_gradient = False
    return tensor


def tensors_of(layer: paddle.nn.Layer) -> dict[str, Tensor]:
    members = {**layer._parameters, **layer._buffers, **vars(layer)}
    return {name: it for name, it in members.items() if isinstance(it, Tensor | paddle.pir.Value)}


def values_of(tensor: Tensor) -> Array:
    return widen(tensor.numpy())


class _UncountedPlan(Plan):
    def tally(self, kernel: Kernel, phase: str) -> Tally:
        return Tally()


@contextlib.contextmanager
def on_host_without_trace() -> Iterator[None]:
    """Stock code may draw random numbers, or warn, and the user's program must not notice."""
    with contextlib.ExitStack() as stack:
        for manager in _ONE_TRIAL_AT_A_TIME, eagerly(), default_place(host_place()), warnings.catch_warnings():
            stack.enter_context(manager)
        stack.callback(vars(current).update, dict(vars(current)))
        current.wanted = None, None
        # These take the default place, because Paddle 3.0 fails if one is named.
        stack.callback(paddle.set_rng_state, paddle.get_rng_state())
        # A recompute that counts saved tensors would count those of the trial.
        stack.enter_context(device_at(host_place()).isolated(grad=not saved_tensor_hooks_active()))
        stack.enter_context(scoped(backends=(COMPOSED, HOST), make_plan=_UncountedPlan))
        stack.enter_context(avx512.raising_where_missing())
        warnings.simplefilter("ignore")
        yield


@functools.cache
def _parameters(stock: Function) -> tuple[list[str], dict[str, Any]]:
    parameters = inspect.signature(stock).parameters
    return list(parameters), {name: it.default for name, it in parameters.items() if it.default is not it.empty}


def _reads_of(stock: Function, values: tuple[Any, ...]) -> _Reads:
    found = reach(stock, values)
    keys = (it for function in found.functions for it in function.__code__.co_consts if type(it) is str)
    names = frozenset({"training", *found.names, *filter(str.isidentifier, keys)})
    classes = type(values[0]).__mro__ if isinstance(values[0], paddle.nn.Layer) else ()
    scopes, shared = [getattr(stock, "__globals__", {}), *map(vars, classes)], []
    for scope in scopes:
        for name, it in ((name, scope[name]) for name in names if name in scope):
            if isinstance(it, _VALUES):
                shared.append((scope, name))
            elif isinstance(it, dict) or (type(it).__dictoffset__ and is_followed(it)):
                inner = it if isinstance(it, dict) else vars(it)
                scopes += [inner] * (len(scopes) < 64 and not any(inner is seen for seen in scopes))
    return _Reads(names, ([it for it, _ in shared], [name for _, name in shared]))


def _setting(value: Any, names: frozenset[str], depth: int = _DEPTH) -> Any:
    """Return what the stock code may branch on: plain values, ranks, dtypes, and the attributes that it names."""
    kind = type(value)
    if kind is Tensor or kind is _Parameter:  # Reading a dtype costs ten times as much as reading its size.
        return len(value.shape), value.element_size() == 4 or value.dtype
    if kind is Deferred or kind is paddle.pir.Value:
        return value.ndim, value.dtype
    if kind is list or kind is tuple:
        return tuple([it if type(it) in _PLAIN else _setting(it, names, depth) for it in value])
    if isinstance(value, _VALUES) or kind is np.ndarray:
        return value.tobytes() if kind is np.ndarray else value
    if not (depth and (kind.__dictoffset__ or kind is dict)):  # An argument may be new at each call.
        return id(kind if depth == _DEPTH else value)
    held, found = value if isinstance(value, dict) else object.__getattribute__(value, "__dict__"), list[Hashable]()
    for scope in held, held.get("_parameters", {}):
        for name in names.intersection(scope):
            found += name, it if type(it := scope[name]) in _PLAIN else _setting(it, names, depth - 1)
    return tuple(found)


def _results(function: Function, sample: Sample) -> list[Tensor | None] | None:
    """Return the outputs, the inputs as they are left, and their gradients, or None for a call that is left alone."""
    with paddle.set_grad_enabled(sample.has_gradient and paddle.is_grad_enabled()):
        result = function(*sample.arguments, **sample.keywords)
    if result is NotImplemented:
        return None
    if result is None:
        raise ValueError("it returns nothing")
    result = computed(result)
    outputs = [evaluate(it) for it in (result if isinstance(result, tuple) else [result])]
    given = (*sample.arguments, *sample.keywords.values())
    inputs = [
        it for value in given for it in (tensors_of(value).values() if isinstance(value, paddle.nn.Layer) else [value])
    ]
    inputs = [it for it in inputs if isinstance(it, Tensor)]
    if sample.has_gradient and paddle.is_grad_enabled() and not outputs[0].stop_gradient:
        seed = made_up(*outputs[0].shape, seed=9, dtype=tensor_dtype(outputs[0]))
        run_nested_backward(outputs[:1], [seed.detach()], create_graph=False)
    return [*outputs, *inputs, *(it.grad for it in inputs)]


def _difference(expected: list[Tensor | None] | None, actual: list[Tensor | None] | None, allowed: float) -> str:
    if expected is None or actual is None:
        return ""
    forms = [[it if it is None else (it.shape, it.dtype) for it in side] for side in (expected, actual)]
    if forms[0] != forms[1]:
        return "other shapes, dtypes or gradients"
    pairs = [(theirs, ours) for theirs, ours in zip(expected, actual, strict=True) if theirs is not None]
    of_halves = tolerance(*{tensor_dtype(theirs) for theirs, _ in pairs} - {"float32"})
    for index, (theirs, ours) in enumerate(pairs):
        sizes = np.abs(wanted := np.atleast_1d(values_of(theirs)))
        # Each row has a size of its own, and a gradient's row whose terms cancel has the rounding of the others.
        bound = max(allowed, of_halves.guard) * (sizes.max(-1, keepdims=True) + bool(index) * sizes.max() / 100)
        if not (np.abs(values_of(ours) - wanted) <= bound + of_halves.floor).all():
            return "other gradients or inputs" if index else "other values"
    return ""
