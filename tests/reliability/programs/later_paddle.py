"""Take each private symbol away from normdispatch in turn, in a forked child, and check every op without it."""

import importlib
import json
import os
import pkgutil
import sys
import traceback
import warnings

import numpy as np
import paddle


def hide(path):
    """Delete it for our import. Paddle's own code may need it later, so it then comes back for all but us."""
    module, _, attributes = path.partition(":")
    *parents, name = attributes.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(parents)}")
    original = vars(owner)[name]
    delattr(owner, name)
    importlib.import_module("normdispatch")

    def for_paddle_only(function):
        def guarded(*arguments, **keywords):
            assert not sys._getframe(1).f_globals["__name__"].startswith("normdispatch"), f"{path} was used"
            return function(*arguments, **keywords)

        return guarded

    if hasattr(original, "__set__"):
        original = property(for_paddle_only(original.__get__), original.__set__)
    elif callable(original) and not isinstance(original, type):
        original = for_paddle_only(original)
    setattr(owner, name, original)


def break_hooks(_):
    """A later 3.3 has every symbol, but its hooks no longer replace a gradient."""
    paddle.__version__ = "3.3.9"
    paddle.Tensor._register_grad_hook = lambda tensor, hook: None


def check_every_op():
    import normdispatch as nd
    from normdispatch.testing.run import run_case
    from normdispatch.testing.suites import SUITES
    from support.attention import check_attention
    from support.tensors import assert_close, normal, tensor, values
    from support.user_ops import check_soft_sign, define_soft_sign

    for suite in SUITES.values():
        run_case(suite.full)
    check_attention(causal=True)
    check_soft_sign(define_soft_sign())

    strided, weight = tensor(normal(6, 2, 2), trainable=True), tensor(np.ones(12), trainable=True)
    y = nd.rms_norm(strided.transpose([2, 1, 0]), weight, begin_norm_axis=1, epsilon=0, out_dtype="float16")
    y.astype("float32").sum().backward()
    rows = normal(6, 2, 2).T.reshape(2, 12)
    normalised = rows / np.sqrt(np.mean(rows * rows, 1, keepdims=True))
    assert_close(y, normalised.reshape(2, 2, 6))
    assert_close(weight.grad, normalised.sum(0))

    weight.clear_gradient(False)
    nd.rms_norm(tensor(np.zeros((0, 12))), weight).sum().backward()
    assert values(weight.grad).tolist() == [0] * 12
    return {backend for _, backend in nd.stats().calls}


def run_child(change, path):
    change(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        backends = check_every_op()
    ours = [str(it.message) for it in caught if it.category.__name__ == "DispatchWarning"]
    assert len(ours) == 1, ours
    assert (path.replace(":", ".") if change is hide else "self-test") in ours[0], ours
    # Where only the self-test fails, the running statistics need no gradient and so keep their kernel.
    assert backends == {"composed"} if change is hide else backends <= {"composed", "cpu"}, backends


failed = []
for change, path in [(break_hooks, ""), *((hide, path) for path in json.loads(sys.argv[1]))]:
    if (child := os.fork()) == 0:
        try:
            run_child(change, path)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        failed.append(path or "the self-test")
sys.exit(f"failed without {failed}" if failed else 0)
