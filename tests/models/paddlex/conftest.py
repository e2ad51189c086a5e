import os

# PaddleX would ask its model hubs whether they can be reached.
os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"
