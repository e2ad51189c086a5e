"""What rewritten code calls: a call or operator goes to a substitution, to more rewritten code, or to its target."""

import contextlib
import functools
import importlib
import inspect
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from paddle import Tensor

from normdispatch.models.deferred import LENT, Deferred, Step, Wanted, compute_pending, current, evaluate, lend
from normdispatch.models.rewrite.compiler import WANTED, rewritten
from normdispatch.models.substitution import Substitution
from normdispatch.nn.class_swap import stock_class
from normdispatch.nn.reach import may_assign, model_code, module_of, package_of, reach

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# These functions and methods of Paddle's change no tensor, so a deferred value can wait across them.
_HARMLESS = frozenset(
    """abs add all any arange astype auto_cast bmm bool cast clip clone concat contiguous convert_attention_mask
    convert_dtype cos current_expected_place detach dim divide einsum embedding enable_grad equal exp expand expand_as
    finfo flatten float full full_like gather get_default_dtype get_device get_rng_state_tracker index_select
    is_compiled_with_cuda is_compiled_with_xpu item linear log masked_fill matmul max maximum mean min minimum mm
    multiply no_grad numel ones ones_like pad permute pow repeat_interleave reshape rng_state rsqrt scale shape sigmoid
    sin slice softmax split sqrt squeeze stack subtract sum tanh tile to_tensor transpose tril triu unsqueeze view where
    zeros zeros_like""".split()  # noqa: SIM905
)
_WRITING_OPTIONS = frozenset({"out", "output", "inplace", "max_norm"})
_HARMLESS_OTHERS = {
    id(it): it
    for it in (
        *(abs, bool, float, getattr, hasattr, int, isinstance, len, list, max, min, range, str, tuple, type),
        *(contextlib.nullcontext, np.finfo, np.sqrt, *vars(math).values()),
    )
}
_PLAIN_VALUES = Tensor, Deferred, Number, list, tuple, dict, str, range, np.ndarray, ModuleType
_OPERANDS = Tensor, Deferred, float, int, np.floating, paddle.pir.Value
_OPERATORS = {
    getattr(operator, prefix + name): f"paddle.{function}"
    for name, function in {"add": "add", "mul": "multiply", "truediv": "divide", "matmul": "matmul"}.items()
    for prefix in ("", "i")
} | {operator.getitem: "paddle.getitem"}
# paddle.matmul wraps the function of paddle.tensor, and that module's name is also a function's.
_PADDLE_MODULES = "paddle", "paddle.tensor", "paddle.nn.functional", "paddle.nn.functional.flash_attention"


class Runtime:
    """`marks` are further names that show a helper to be worth rewriting."""

    operator, current, evaluate, lend = operator, current, staticmethod(evaluate), staticmethod(lend)

    def __init__(self, substitutions: Iterable[Substitution], marks: Collection[str] = ()) -> None:
        self._table = {it.callee: it for it in substitutions}
        self._short_names = {name.rpartition(".")[2] for name in self._table}
        self.marks = {*marks, *(name.rpartition(".")[2] for name, it in self._table.items() if not it.is_a_step)}
        self._starting_operators = {it for it, name in _OPERATORS.items() if name[7:] in self.marks}
        # Each function is kept with its name, so that its id stays its own.
        self._paddle_functions = {
            id(function): (name, function)
            for module in map(importlib.import_module, _PADDLE_MODULES)
            for name in self._table
            if name.startswith("paddle.") and callable(function := getattr(module, name[7:], None))
            if not isinstance(function, FunctionType) or package_of(function) == "paddle"
        }
        self._copies: WeakKeyDictionary[FunctionType, FunctionType | None] = WeakKeyDictionary()
        self._is_marked: dict[object, bool] = {}
        self._plain: dict[int, object] = dict(_HARMLESS_OTHERS)

    def copy_of(self, function: FunctionType) -> FunctionType | None:
        if function.__closure__:  # It may refer to the function, which its copy would then keep alive.
            return rewritten(function, self)
        if function not in self._copies:
            self._copies[function] = rewritten(function, self)
        return self._copies[function]

    def call(self, wanted: Wanted, callee: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # Most calls come while nothing is deferred, and go to a layer or a function that is of no interest.
        if not current.alive and (id(callee) in self._plain or (not wanted and id(type(callee)) in self._plain)):
            return callee(*arguments, **keywords)
        if type(callee) is functools.partial:
            return self.call(wanted, callee.func, *callee.args, *arguments, **callee.keywords | keywords)
        if (name := self._name_of(callee)) is not None:
            current.wanted = None, wanted
            if (result := self._substituted(name, callee, arguments, keywords)) is not NotImplemented:
                return result
        code = self._layer_code(callee, keywords) if isinstance(callee, paddle.nn.Layer) else model_code(callee)
        if code and (current.pending or self._reaches_a_mark(*code, arguments)) and (copy := self.copy_of(code[0])):
            arguments, keywords = _evaluated_unless_named(copy, len(code[1]), arguments, keywords)
            result = copy(*code[1], *arguments, **keywords, **{WANTED: wanted})
            return result.evaluated() if type(result) is Deferred and result.state is LENT else result

        arguments, keywords = _evaluated(arguments, keywords)
        if current.pending and not _is_harmless(callee, arguments, keywords):
            compute_pending()
        if isinstance(callee, paddle.nn.Layer):
            current.wanted = callee, wanted if wanted and _is_called_directly(callee) else None
        elif arguments and _is_recompute(callee):
            arguments, name = (self._for_recompute(arguments[0]), *arguments[1:]), "recompute"
        if not name and isinstance(callee, paddle.nn.Layer):
            self._plain[id(type(callee))] = type(callee)
        elif not name and type(callee) is FunctionType and callee.__globals__.get(callee.__name__) is callee:
            self._plain[id(callee)] = callee
        try:
            return callee(*arguments, **keywords)
        finally:
            current.wanted = None, None

    def call_method(self, owner: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        if type(owner) is Tensor and name not in self.marks and not current.alive:
            return getattr(owner, name)(*arguments, **keywords)
        if not isinstance(owner, Tensor | Deferred):
            return self.call(None, getattr(self.before_read(owner, name), name), *arguments, **keywords)
        stock, arguments = functools.partial(_method, name), (owner, *arguments)
        result = self._substituted(f"paddle.{name}", stock, arguments, keywords)
        if result is NotImplemented and "out" in keywords:
            compute_pending()
        return _stock(stock, arguments, keywords) if result is NotImplemented else result

    def operate(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if function not in self._starting_operators and not current.alive:
            return function(left, right)
        # Without such a method, an augmented assignment makes a new tensor.
        if function.__name__[0] == "i" and hasattr(left, f"__{function.__name__}__"):
            compute_pending()
        elif function in _OPERATORS and isinstance(left, _OPERANDS):
            result = self._substituted(_OPERATORS[function], function, (left, right), {})
            if result is not NotImplemented:
                return result
        if current.pending and not (isinstance(left, _PLAIN_VALUES) and isinstance(right, _PLAIN_VALUES)):
            compute_pending()
        return function(evaluate(left), evaluate(right))

    def _name_of(self, callee: Any) -> str | None:
        """Return the callee's name in the table, if it is there."""
        if known := self._paddle_functions.get(id(callee)):
            return known[0]
        named = callee if isinstance(callee, FunctionType) else type(callee)
        name = f"{module_of(named)}.{named.__name__}" if named.__name__ in self._short_names else None
        return name if name in self._table else None

    def _substituted(self, name: str, stock: Callable[..., Any], arguments: Arguments, keywords: Keywords) -> Any:
        substitution, values = self._table.get(name), (*arguments, *keywords.values())
        if substitution is None or (substitution.is_a_step and Deferred not in map(type, values)):
            return NotImplemented
        if (result := substitution.apply(stock, arguments, keywords)) is not NotImplemented:
            for used in (it for it in values if type(it) is Deferred and it is not result):
                current.pending.pop(id(used), None)
        if type(result) is Step:
            return Deferred(result, functools.partial(_stock, stock, arguments, keywords), values)
        return result

    def _layer_code(self, layer: paddle.nn.Layer, keywords: Keywords) -> tuple[FunctionType, Arguments] | None:
        """While a value waits, a sublayer's code is followed like a helper's."""
        if not (current.pending and _is_called_directly(layer) and not _is_patched(layer)):
            return None
        forward = inspect.getattr_static(type(layer), "forward")
        if not keywords and module_of(forward) == "paddle.utils.decorator_utils":  # It only renames keywords.
            forward = getattr(forward, "__wrapped__", forward)
        return (forward, (layer,)) if isinstance(forward, FunctionType) else None

    def _reaches_a_mark(self, function: FunctionType, bound: Arguments, arguments: Arguments) -> bool:
        owners = *bound, *arguments[:1]
        if (key := (function.__code__, *map(type, owners))) not in self._is_marked:
            found = reach(function, owners)
            # A patched sublayer has to be told which of its results are read.
            self._is_marked[key] = bool(self.marks & {function.__name__, *found.names}) or any(
                map(_is_patched, found.members.values())
            )
        return self._is_marked[key]

    def _for_recompute(self, callee: Any) -> Any:
        """`recompute` calls it again during backward, and wants a tensor for each item of its result."""
        if not (inspect.isroutine(callee) or type(callee) is functools.partial):
            return callee
        return functools.wraps(callee, updated=())(lambda *args, **kw: evaluate(self.call(None, callee, *args, **kw)))

    @staticmethod
    def evaluate_if(value: Any, condition: Callable[[], bool]) -> Any:
        return value.evaluated() if type(value) is Deferred and condition() else value

    @staticmethod
    def may_be(truth: bool, read: Callable[[], object], attributes: tuple[str, ...]) -> bool:
        """Return whether a flag may have this truth value. Only a plain value that stays as it is can be known."""
        try:
            value = read()
            for name in attributes:
                if may_assign(attributes, *stock_class(value).__mro__):
                    return True
                value = inspect.getattr_static(value, name)
        except (AttributeError, NameError):
            return True
        return bool(value) == truth if type(value) in (bool, int, float, type(None)) else True

    @staticmethod
    def before_read(owner: Any, name: str) -> Any:
        """A property, or the indexing of an object, may run any code."""
        if current.pending and (member := getattr(type(owner), name, None)) is not None:
            function = member.fget if isinstance(member, property) else member if name == "__getitem__" else None
            if function and model_code(function):
                compute_pending()
        return evaluate(owner)

    @staticmethod
    def before_write(owner: Any) -> Any:
        compute_pending()
        return owner

    @staticmethod
    def managed(manager: Any) -> Any:
        """Paddle's own contexts change only a mode, and each deferred value knows that of its making."""
        made_by = getattr(manager, "gen", type(manager))
        frame = getattr(made_by, "gi_frame", None)
        module = frame.f_globals.get("__name__", "") if frame else made_by.__module__
        is_known = made_by is contextlib.nullcontext or (
            module.startswith("paddle.") and "hooks" not in made_by.__name__
        )
        return manager if is_known else _after_pending(manager)

    @staticmethod
    def iterated(values: Any) -> Any:
        return values if isinstance(values, _PLAIN_VALUES) else _each_after_pending(values)


@contextlib.contextmanager
def _after_pending(manager: Any) -> Iterator[Any]:
    compute_pending()
    with manager as value:
        yield value
        compute_pending()


def _each_after_pending(values: Iterable[Any]) -> Iterator[Any]:
    compute_pending()
    for value in values:
        yield value
        compute_pending()


def _is_patched(value: object) -> bool:
    return isinstance(value, paddle.nn.Layer) and type(value) is not stock_class(value)


def _is_called_directly(layer: paddle.nn.Layer) -> bool:
    """Return whether nothing comes between a call of the layer and its class's `forward`."""
    cls, has_hooks = type(layer), layer._forward_pre_hooks or layer._forward_post_hooks
    is_usual = cls.__call__ is paddle.nn.Layer.__call__ and cls._build_once is paddle.nn.Layer._build_once
    return is_usual and not has_hooks and "forward" not in vars(layer)


def _is_recompute(callee: object) -> bool:
    """This is Paddle's function, or that of PaddleNLP or PaddleFormers around it."""
    return type(callee) is FunctionType and callee.__name__ == "recompute" and package_of(callee).startswith("paddle")


def _is_harmless(callee: Any, arguments: Arguments, keywords: Keywords) -> bool:
    if id(callee) in _HARMLESS_OTHERS:
        return True
    owner = getattr(callee, "__self__", None)
    is_paddles = isinstance(owner, Tensor) or package_of(getattr(callee, "__func__", callee)) == "paddle"
    writes = any(keywords.get(it) is not None and keywords[it] is not False for it in _WRITING_OPTIONS)
    is_known = getattr(callee, "__name__", "").lstrip("_") in _HARMLESS and "distributed.comm" not in module_of(callee)
    return is_paddles and is_known and not writes


def _method(name: str, owner: Tensor, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(owner, name)(*arguments, **keywords)


def _evaluated(arguments: Arguments, keywords: Keywords) -> tuple[Arguments, Keywords]:
    if Deferred not in map(type, (*arguments, *keywords.values())):
        return arguments, keywords
    return tuple(map(evaluate, arguments)), {name: evaluate(value) for name, value in keywords.items()}


def _stock(callee: Callable[..., Any], arguments: Arguments, keywords: Keywords) -> Any:
    arguments, keywords = _evaluated(arguments, keywords)
    return callee(*arguments, **keywords)


def _evaluated_unless_named(
    function: FunctionType, bound: int, arguments: Arguments, keywords: Keywords
) -> tuple[Arguments, Keywords]:
    """In `*args` or `**kwargs`, a deferred value could leave unseen."""
    code = function.__code__
    names, count = (
        code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount],
        code.co_argcount,
    )
    positional = tuple(it if index < count else evaluate(it) for index, it in enumerate(arguments, bound))
    return positional, {name: it if name in names else evaluate(it) for name, it in keywords.items()}
