"""Runs a command, and prints its seconds, the peak resident bytes of its largest process, and CPU seconds.

Linux starts a process's peak at its parent's, so the parent must be as small as this one.
"""

import resource
import subprocess
import sys
import time

start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, 1024 * used.ru_maxrss, used.ru_utime + used.ru_stime)
sys.exit(status)
