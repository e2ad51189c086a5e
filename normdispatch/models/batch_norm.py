"""The rule for Paddle's batch norm and sync batch norm layers."""

import paddle

from normdispatch.models.devices import FASTER_IN_STOCK, devices_of
from normdispatch.models.rule import Change, Skip, swap_forward
from normdispatch.nn.class_swap import earlier_swap
from normdispatch.nn.stock_batch_norm import PADDLES, BatchNormForward, base_of


def batch_norm_rule(layer: paddle.nn.Layer) -> Change | Skip | None:
    base = base_of(layer, PADDLES)
    if base is None or "_sync" in vars(layer):  # a converted layer is ours already, and undo must not unsync it
        return None
    if earlier := earlier_swap(layer, BatchNormForward):
        return earlier
    # The sync layer is patched on every device: on a GPU, its input gradient is wrong for uneven batches.
    synced = base is paddle.nn.SyncBatchNorm
    for device in () if synced else devices_of(layer):
        if device.name in FASTER_IN_STOCK:
            return Skip(f"on {device.name} stock is faster: it is one op, with less work on the host")
    return swap_forward(layer, base, BatchNormForward(synced), calls_helpers=True)
