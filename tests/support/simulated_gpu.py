"""Makes GPU 0 the described H100 with a made-up clock. The real cuDNN plans and the search ranks; nothing runs."""

import zlib
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pycudnn
from pycudnn import plan
from pycudnn._engine import search
from pycudnn._engine.candidate import Reason
from pycudnn._engine.search import tuner
from pycudnn._gpu import gpu
from pycudnn._gpu.device import DescribedDevice, described_h100

COPY_US = 4.0


class SimulatedGpu(DescribedDevice):
    index = 0

    def __init__(self):
        super().__init__(described_h100()._description)
        # By name: a time, or an exception to raise when it is timed. Other names get a time that never changes.
        self.times = {}
        self.wrong = set()
        self.fault = None

    def is_capturing(self, stream):
        return False

    def synchronize(self, stream):
        if self.fault:
            raise self.fault

    def time_us(self, name, problem):
        time_us = self.times.get(name, 20 + zlib.crc32(f"{name}{problem}".encode()) % 2000 / 10)
        time_us = time_us(problem) if callable(time_us) else time_us
        if isinstance(time_us, pycudnn.CudaError):
            self.fault = time_us
        if isinstance(time_us, BaseException) or self.fault:
            raise self.fault or time_us
        return time_us

    def timed(self, trials, operation, *_):
        """Like the real one, it gives a spread only near the best, and is a little slow for the others."""
        trials = [
            tuner.tried(each, lambda trial, _: trial.timed(self.time_us(trial.result.name, operation.problem)))
            for each in trials
        ]
        best_us = min((trial.result.time_us for trial in trials if trial.program), default=0)
        for index, trial in enumerate(trials):
            if time_us := trial.result.time_us:
                trials[index] = trial.timed(time_us, 0.1) if time_us < 1.25 * best_us else trial.timed(time_us + 2)
        return trials

    def verified(self, trial):
        if trial.result.name in self.wrong:
            return trial.rejected(Reason.WRONG, "3 of 100 checked elements of y are wrong")
        return trial._replace(result=replace(trial.result, error=1e-3))


@contextmanager
def simulated_gpu():
    device = SimulatedGpu()
    pycudnn.clear_caches()
    with (
        mock.patch.dict(gpu._gpus, {0: device}),
        mock.patch.object(plan, "_own_testbed", return_value=search.Testbed(device, 0, None)),
        mock.patch.object(tuner, "timed", device.timed),
        mock.patch.object(tuner, "Verifier", return_value=device),
        mock.patch.object(tuner, "copy_time", return_value=COPY_US),
        mock.patch.object(search, "copy_time", return_value=COPY_US),
    ):
        yield device
    pycudnn.clear_caches()
