"""A stand-in for Tecorigin's package, which loads its own custom ops."""

import os

from paddle.utils.cpp_extension.extension_utils import load_op_meta_info_and_register_op

from . import ops

__all__ = ["ops"]

load_op_meta_info_and_register_op(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "sdaa.so"))
