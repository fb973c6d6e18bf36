"""One runtime in a process of its own: `python drivers MODULE.CLASS SETTINGS`.

Each line on standard input names a method and its arguments, in JSON, and gets one line back.
"""

import importlib
import json
import os
import sys

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # what a runtime prints must not be taken for a reply
module, name = sys.argv[1].split(".")
driver = getattr(importlib.import_module(module), name)(**json.loads(sys.argv[2]))
print("null", file=replies, flush=True)
for line in sys.stdin:
    method, *arguments = json.loads(line)
    print(json.dumps(getattr(driver, method)(*arguments)), file=replies, flush=True)
