"""Builds the tests' plug-in device with three faults, and runs the doctor on train.py there, for `make doctor`."""

import os
from pathlib import Path

import normdispatch as nd
from support.devices import BROKEN_ACTIVATIONS, device_environment

# On a real device, `normdispatch doctor train.py` is all that you need.
os.environ.update(device_environment(faults=BROKEN_ACTIVATIONS))
print(nd.doctor(Path(__file__).with_name("train.py")))
