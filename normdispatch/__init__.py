"""RMSNorm, attention and batch norm for PaddlePaddle on any device, by the fastest kernel that works there."""

from normdispatch import _startup

if not _startup.is_command_line():
    _startup.require_paddle()

    from normdispatch import compat, nn
    from normdispatch.diagnostics.in_process import report
    from normdispatch.dispatch.arguments import checked_device_of as device_of
    from normdispatch.dispatch.configuration import Settings, configure, settings, use_backends
    from normdispatch.dispatch.contract import (
        CONTRACT_VERSION,
        Call,
        Kernel,
        Refusal,
        TensorSpec,
        Unavailable,
        hookimpl,
    )
    from normdispatch.dispatch.device import Device
    from normdispatch.dispatch.errors import (
        DispatchWarning,
        KernelError,
        NoKernelError,
        SettingError,
        SyncError,
        UnallocatedTensorError,
    )
    from normdispatch.dispatch.explanation import Explanation, explain
    from normdispatch.dispatch.registry import register, unregister
    from normdispatch.dispatch.statistics import Stats, reset_stats, stats
    from normdispatch.models import Patch, patch, register_rms_norm
    from normdispatch.ops.attention import attention
    from normdispatch.ops.batch_norm.functional import batch_norm, sync_batch_norm
    from normdispatch.ops.masked_mean.functional import masked_mean
    from normdispatch.ops.masks.functional import mask_add, masked_softmax
    from normdispatch.ops.rms_norm.functional import add_rms_norm, rms_norm

__version__ = "0.1.0"

__all__ = [
    "CONTRACT_VERSION",
    "Call",
    "Device",
    "DispatchWarning",
    "Explanation",
    "Kernel",
    "KernelError",
    "NoKernelError",
    "Patch",
    "Refusal",
    "SettingError",
    "Settings",
    "Stats",
    "SyncError",
    "TensorSpec",
    "UnallocatedTensorError",
    "Unavailable",
    "add_rms_norm",
    "attention",
    "batch_norm",
    "compat",
    "configure",
    "device_of",
    "explain",
    "hookimpl",
    "mask_add",
    "masked_mean",
    "masked_softmax",
    "nn",
    "patch",
    "register",
    "register_rms_norm",
    "report",
    "reset_stats",
    "rms_norm",
    "settings",
    "stats",
    "sync_batch_norm",
    "unregister",
    "use_backends",
]
