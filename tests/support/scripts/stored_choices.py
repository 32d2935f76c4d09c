"""Searches with a store and a kernel cache in the folder given, and reports choices, result bits and effort."""

import hashlib
import json
import os
import sys
from dataclasses import replace
from unittest import mock

import pycudnn
from pycudnn._engine.search import timing
from pycudnn._gpu import nvrtc
from pycudnn._gpu.gpu import gpu
from pycudnn.problem import DIRECTIONS
from tests.support.gpu_memory import GpuMemory
from tests.support.harness import check_program
from tests.support.oracle import Oracle

os.environ["PYCUDNN_CACHE_DIR"] = sys.argv[1]
options = pycudnn.Options(search="exhaustive", deterministic=True, store=sys.argv[1])
dense = pycudnn.Problem((4, 16, 14, 14), (16, 16, 3, 3), dtype="float16", layout="channels_last", padding=1)
choices = []
with (
    mock.patch.object(nvrtc, "_compile", wraps=nvrtc._compile) as compilations,
    mock.patch.object(timing, "timer", wraps=timing.timer) as timings,
):
    for layer in (dense, replace(dense, w_shape=(16, 1, 3, 3), groups=16)):
        for problem in (replace(layer, direction=direction) for direction in DIRECTIONS):
            plan = pycudnn.Plan(problem, options)
            outputs = check_program(plan._choice.program, plan.algorithm, Oracle(problem), gpu(), GpuMemory(gpu()))
            choices.append([plan.algorithm, hashlib.sha256(b"".join(outputs)).hexdigest()])
print(json.dumps({"choices": choices, "timings": timings.call_count, "compilations": compilations.call_count}))
