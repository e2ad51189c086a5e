"""Print what a stock Llama does on the first plug-in device, then compare a patched one with the CPU."""

import paddle

import normdispatch as nd
from models.llama_on_device import assert_patched_matches_the_cpu, llama_on, stock_outcome

names = paddle.device.get_all_custom_device_type()
assert names, "Paddle has loaded no plug-in device"
device = f"{names[0]}:0"
print("stock:", stock_outcome(device))
if any("nd.enable" in note for note in nd.patch(llama_on(device)).notes):
    print("its views need nd.enable")
    nd.enable()
assert_patched_matches_the_cpu(device)
