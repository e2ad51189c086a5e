"""Print each setting that an argument names, and check that `configure` takes it under the same name."""

import importlib
import json
import sys

found = {}
for path in sys.argv[1:]:
    module, _, setting = path.rpartition(".")
    found[path] = getattr(importlib.import_module(module).settings(), setting)
    importlib.import_module(module).configure(**{setting: found[path]})
print(json.dumps(found))
