"""Imports, forks, and then uses the GPU on both sides."""

import json
import multiprocessing

import pycudnn


def family():
    return pycudnn.Plan(pycudnn.Problem((1, 4, 8), (4, 4, 3), dtype="float32")).algorithm.partition(":")[0]


with multiprocessing.get_context("fork").Pool(1) as pool:
    print(json.dumps([pool.apply(family), family()]))
