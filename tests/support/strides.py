"""Tensors that hold given values in memory that is not contiguous."""

import numpy as np
import paddle

from normdispatch.dtypes import narrow
from normdispatch.testing.run import CaseRun

LAYOUTS = ["contiguous", "transposed", "every other", "cropped", "expanded"]


def fitted(values, layout):
    """The values, as near as the layout can hold them."""
    return np.broadcast_to(values[-1:], values.shape).copy() if layout == "expanded" and values.ndim else values


def laid_out(values, dtype, layout, place=None):
    """A leaf, whose gaps hold ones. `values` have been fitted."""
    stored = narrow(np.asarray(values), dtype)
    if layout == "contiguous" or not stored.ndim or not stored.size:
        return paddle.to_tensor(stored, place=place)
    if layout == "transposed":
        return paddle.to_tensor(stored.T.copy(), place=place).transpose(list(range(stored.ndim))[::-1]).detach()
    if layout == "expanded":
        first = paddle.to_tensor(stored[:1], place=place)
        return first.as_strided(stored.shape, [0, *first.strides[1:]]).detach()
    index = (slice(1, None, 2) if layout == "every other" else slice(1, -1),) * stored.ndim
    whole = narrow(np.ones([2 * size if layout == "every other" else size + 2 for size in stored.shape]), dtype)
    whole[index] = stored
    return paddle.to_tensor(whole, place=place)[index].detach()


def placement(tensor):
    return tensor.shape, tensor.strides, tensor.data_ptr()


class StridedExamination(CaseRun):
    """Inputs and then incoming gradients take the layouts in turn, and must keep them."""

    def __init__(self, case, layouts, place=None, poor_device=False):
        names = [*case.dtypes, "the gradient of y", "the gradient of total"]
        self._layouts, self._placements = dict(zip(names, layouts, strict=False)), {}
        for name, layout in self._layouts.items():
            is_written = name.startswith("running")
            if (is_written and layout == "expanded") or (poor_device and (is_written or name not in case.dtypes)):
                self._layouts[name] = "contiguous"
        super().__init__(case, place)

    def _arranged(self, arrays):
        if "values" in arrays and "expanded" in (self._layouts["values"], self._layouts["mask"]):
            arrays["values"] = np.nan_to_num(arrays["values"], nan=3.0)  # the mask would no longer hide them
        return {
            name: fitted(array, self._layouts.get(name) or self._layouts[f"the gradient of {name}"])
            for name, array in arrays.items()
        }

    def _tensor(self, name, values, dtype):
        tensor = laid_out(values, dtype, self._layouts[name], self._place)
        self._watched[name] = tensor, narrow(np.asarray(values), dtype).tobytes()
        self._placements[name] = tensor, placement(tensor)
        return tensor

    def check_unchanged(self):
        super().check_unchanged()
        for name, (tensor, before) in self._placements.items():
            assert placement(tensor) == before, f"{name} was moved"
