import json
import traceback

import paddle

from models import zoo, zoo_on_device

device, outcomes = paddle.get_device(), {}
paddle.set_flags({"FLAGS_use_stride_kernel": False})
for name in zoo.ZOO:
    outcomes[name] = {"is_stock_right": zoo_on_device.is_stock_right(device, name), "failure": None}
    try:
        zoo_on_device.assert_patched_matches_the_cpu(device, name)
    except Exception:
        outcomes[name]["failure"] = traceback.format_exc()
print(json.dumps(outcomes))
