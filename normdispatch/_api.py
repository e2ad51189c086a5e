"""The package's public names. Importing one here, under its own name, exports it."""

from normdispatch import _paddle as _paddle  # It comes first, since it says what to do if Paddle is missing.
from normdispatch import compat as compat
from normdispatch import nn as nn
from normdispatch._paddle.devices import Device as Device
from normdispatch.dispatch.arguments import device_of as device_of
from normdispatch.dispatch.contract import CONTRACT_VERSION as CONTRACT_VERSION
from normdispatch.dispatch.contract import Call as Call
from normdispatch.dispatch.contract import Kernel as Kernel
from normdispatch.dispatch.contract import Refusal as Refusal
from normdispatch.dispatch.contract import TensorSpec as TensorSpec
from normdispatch.dispatch.contract import Unavailable as Unavailable
from normdispatch.dispatch.contract import hookimpl as hookimpl
from normdispatch.dispatch.explain import Explanation as Explanation
from normdispatch.dispatch.explain import explain as explain
from normdispatch.dispatch.registry import register as register
from normdispatch.dispatch.registry import unregister as unregister
from normdispatch.dispatch.settings import Settings as Settings
from normdispatch.dispatch.settings import configure as configure
from normdispatch.dispatch.settings import settings as settings
from normdispatch.dispatch.settings import use_backends as use_backends
from normdispatch.enabling import Enabled as Enabled
from normdispatch.enabling import enable as enable
from normdispatch.errors import DispatchWarning as DispatchWarning
from normdispatch.errors import KernelError as KernelError
from normdispatch.errors import NoKernelError as NoKernelError
from normdispatch.errors import ScriptError as ScriptError
from normdispatch.errors import SettingError as SettingError
from normdispatch.errors import SyncError as SyncError
from normdispatch.errors import UnallocatedTensorError as UnallocatedTensorError
from normdispatch.in_process import doctor as doctor
from normdispatch.in_process import report as report
from normdispatch.models.norms.register import register_layer_norm as register_layer_norm
from normdispatch.models.norms.register import register_rms_norm as register_rms_norm
from normdispatch.models.patch import patch as patch
from normdispatch.models.summary import Patch as Patch
from normdispatch.nn.class_swap import restore_layer as restore_layer
from normdispatch.ops.attention.op import attention as attention
from normdispatch.ops.batch_norm.op import batch_norm as batch_norm
from normdispatch.ops.batch_norm.op import sync_batch_norm as sync_batch_norm
from normdispatch.ops.define import op as op
from normdispatch.ops.group_norm.op import group_norm as group_norm
from normdispatch.ops.group_norm.op import instance_norm as instance_norm
from normdispatch.ops.layer_norm.op import add_layer_norm as add_layer_norm
from normdispatch.ops.layer_norm.op import layer_norm as layer_norm
from normdispatch.ops.masked_mean.op import masked_mean as masked_mean
from normdispatch.ops.masks.op import mask_add as mask_add
from normdispatch.ops.masks.op import masked_softmax as masked_softmax
from normdispatch.ops.rms_norm.op import add_rms_norm as add_rms_norm
from normdispatch.ops.rms_norm.op import rms_norm as rms_norm
from normdispatch.verify.statistics import Stats as Stats
from normdispatch.verify.statistics import reset_stats as reset_stats
from normdispatch.verify.statistics import stats as stats

globals()["__all__"] = sorted(name for name in globals() if not name.startswith("_"))
