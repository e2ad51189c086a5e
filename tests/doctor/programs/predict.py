"""Runs an exported model on the device that its second argument names."""

import sys

import numpy as np
from paddle import inference

prefix, device = sys.argv[1:]
config = inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
if device != "cpu":
    config.enable_custom_device(device)
predictor = inference.create_predictor(config)
while True:
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(np.random.randn(4, 8).astype("float32"))
    predictor.run()
    print(predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu())
