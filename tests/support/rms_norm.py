"""The base case of the tests: x = [[3, 4]], a weight of ones, and a gradient of ones."""

import numpy as np

X = [[3.0, 4.0]]
RMS = np.sqrt(12.5 + 1e-6)
Y = np.array(X) / RMS
DX = (1 - Y * Y.mean()) / RMS
