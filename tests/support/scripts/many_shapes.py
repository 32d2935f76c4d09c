"""Convolves 10,000 shapes, and reports this process's memory once the caches are full and at the end."""

import json
import os
from pathlib import Path

import pycudnn
from pycudnn._gpu.gpu import gpu
from pycudnn._gpu.memory import Allocation

with gpu().current():
    x, w, y = (Allocation(1 << 20) for _ in range(3))


def usage():
    gpu().synchronize(0)
    info = pycudnn.cache_info()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "calls": info.calls,
        "plans": info.plans,
        "host_mib": resident >> 20,
        "device_mib": info.workspace_bytes >> 20,
    }


reports = []
for length in range(1, 10_001):
    # Depthwise lengths share their plans, so the dense ones must fill that cache by the first report.
    groups = 1 if length % 8 else 8
    shape = (1, 8, length)
    operands = pycudnn.View(x.ptr, shape, "float16"), pycudnn.View(w.ptr, (8, 8 // groups, 3), "float16")
    pycudnn.conv(*operands, padding=1, groups=groups, out=pycudnn.View(y.ptr, shape, "float16"))
    if length in (5000, 10_000):
        reports.append(usage())
print(json.dumps(reports))
