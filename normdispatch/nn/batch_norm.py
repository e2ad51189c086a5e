"""The batch norm layers. Their attributes have the names of Paddle's, which model code often reads and sets."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dtypes import compute_dtype
from normdispatch.nn.parameters import affine_parameters, checked_shape
from normdispatch.ops.batch_norm.op import batch_norm, checked_momentum, sync_batch_norm
from normdispatch.ops.batch_norm.sync import check_group
from normdispatch.ops.channels import is_channels_last
from normdispatch.ops.checks import finite_number, flag, integer

_BatchNormBase: Any = paddle.nn.BatchNorm2D.__base__


class GroupHandle:
    """A process group cannot be deep-copied, so copies of a layer share it."""

    def __init__(self, group: Any) -> None:
        check_group(group)
        self.group = group

    def __deepcopy__(self, memo: object) -> GroupHandle:
        return self


class BatchNorm(_BatchNormBase):
    """Batch norm for inputs of rank 2 to 5, with the arguments and state-dict keys of paddle.nn.BatchNorm2D.

    Its parameters and statistics are float32 (float64 under that default dtype), and AMP leaves them so.
    `Layer.to(dtype=...)` casts them, as it does Paddle's.
    """

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        # Paddle's classes are bases only for the code that finds batch norm layers with isinstance.
        paddle.nn.Layer.__init__(self, dtype=compute_dtype(paddle.get_default_dtype()))
        (self._num_features,) = checked_shape(integer(num_features, "num_features"), "num_features")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be text, not {type(name).__name__}")
        self._momentum = checked_momentum(momentum)
        self._epsilon = finite_number(epsilon, "epsilon", lowest=0)
        self._data_format = "NHWC" if is_channels_last(data_format) else "NCHW"
        self._use_global_stats = None if use_global_stats is None else flag(use_global_stats, "use_global_stats")
        # Paddle's own convert_sync_batchnorm reads these three.
        self._weight_attr, self._bias_attr, self._name = weight_attr, bias_attr, name
        self._cast_to_low_precision = False  # This makes amp.decorate leave the parameters as they are.
        self.weight, self.bias = affine_parameters(self, self._num_features, weight_attr, bias_attr)
        self._mean = self._statistic(name and f"{name}_mean", 0.0)
        self._variance = self._statistic(name and f"{name}_variance", 1.0)

    def _statistic(self, name: str | None, value: float) -> Tensor:
        # The attr has its own initializer, so that set_global_initializer does not apply to it.
        initializer = paddle.nn.initializer.Constant(value)
        attr = paddle.ParamAttr(name, initializer, trainable=False, do_model_average=True)
        return self.create_parameter([self._num_features], attr, self._dtype)

    def _settings(self) -> tuple[bool, float, float, str, bool | None]:
        return self.training, self._momentum, self._epsilon, self._data_format, self._use_global_stats

    def forward(self, x: Tensor) -> Tensor:
        return batch_norm(x, self._mean, self._variance, self.weight, self.bias, *self._settings())

    def extra_repr(self) -> str:
        return (
            f"num_features={self._num_features}, momentum={self._momentum}, epsilon={self._epsilon}, "
            f"data_format={self._data_format}"
        )


class SyncBatchNorm(BatchNorm, paddle.nn.SyncBatchNorm):
    """BatchNorm over the batches of all ranks in `group`, with the arguments and keys of paddle.nn.SyncBatchNorm."""

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
        *,
        use_global_stats: bool | None = None,
        group: Any = None,
    ) -> None:
        # Paddle's sync layer keeps a frozen parameter where its plain one has none, and state dicts must fit it.
        attrs = [paddle.ParamAttr(trainable=False) if attr is False else attr for attr in (weight_attr, bias_attr)]
        super().__init__(num_features, momentum, epsilon, attrs[0], attrs[1], data_format, use_global_stats, name)
        self._sync = GroupHandle(group)

    def forward(self, x: Tensor) -> Tensor:
        tensors = x, self._mean, self._variance, self.weight, self.bias
        return sync_batch_norm(*tensors, *self._settings(), group=self._sync.group)
