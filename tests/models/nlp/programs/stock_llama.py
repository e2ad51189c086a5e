"""Print what an unpatched Llama generates on a device. With --train, also compare its losses with the CPU's."""

import sys

from models.llama_on_device import llama_on, stock_outcome, train, training_on_the_cpu

device, *options = sys.argv[1:]
print("stock:", stock_outcome(device))
if "--train" in options:
    training_on_the_cpu(frozen_norms=False).assert_matches(train(llama_on(device), frozen_norms=False))
