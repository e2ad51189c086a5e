"""Print what a stock Llama does on the first plug-in device, then compare a patched one with the CPU."""

import paddle

import normdispatch as nd
from models.llama_on_device import assert_patched_matches_the_cpu, llama_on, stock_outcome

names = paddle.device.get_all_custom_device_type()
assert names, "Paddle has loaded no plug-in device"
device = f"{names[0]}:0"
if any("FLAGS_use_stride_kernel=0" in note for note in nd.patch(llama_on(device)).notes):
    print("without the flag:", stock_outcome(device))
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
print("stock:", stock_outcome(device))
assert_patched_matches_the_cpu(device)
