"""The kernel that hashes device memory."""

import numpy as np
import pytest

from pycudnn._gpu.launch.checksum import checksum, pieces_of
from pycudnn._gpu.launch.replay import Replay

SIZE = 150_003


def hashes(target, data, start):
    device, memory = target
    address, _data = memory.upload(data)
    pieces = np.array(pieces_of([range(address + start, address + SIZE)]), np.uint64)
    (pieces_at, _pieces), (hashes_at, result) = memory.upload(pieces), memory.upload(np.zeros(len(pieces), np.uint64))
    with device.current():
        replay = Replay(checksum(len(pieces), device), ("pieces", "hashes"), device, plain=True)
        replay((pieces_at, hashes_at), 0, 0, 1.0, 0.0, False)
    return memory.download(result).tobytes()


@pytest.mark.quick
@pytest.mark.parametrize("start", [0, 2, 8])
def test_just_the_bytes_in_the_range_count(target, start):
    data = np.random.default_rng(0).integers(256, size=SIZE, dtype=np.uint8)
    before = hashes(target, data, start)
    for at in (0, 1, 2, 7, 8, 65_535, 65_536, 65_544, SIZE - 4, SIZE - 1):
        changed = data.copy()
        changed[at] ^= 0x80
        assert (hashes(target, changed, start) == before) == (at < start), at


def test_changes_of_sign_and_of_place_do_not_cancel(target):
    values = np.arange(1.0, SIZE // 8 + 2)
    variants = [values, values[[1, 0, *range(2, len(values))]]]
    variants += [np.where(np.isin(values, (1, other)), -values, values) for other in range(2, 20)]
    assert len({hashes(target, each, 0) for each in variants}) == len(variants)
