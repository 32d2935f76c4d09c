"""Launches the kernel that hashes many ranges of device memory at once."""

from collections.abc import Iterable

from pycudnn._gpu.device import Device, LaunchShape
from pycudnn._gpu.launch.elementwise import THREADS
from pycudnn._gpu.launch.program import Program
from pycudnn._gpu.launch.routines import KernelCall
from pycudnn._gpu.source import Source

_PIECE_BYTES = 64 << 10


def pieces_of(ranges: Iterable[range]) -> list[tuple[int, int]]:
    """Cuts ranges of addresses into the work of one block each, which is an address and a number of bytes."""
    return [(start, min(_PIECE_BYTES, each.stop - start)) for each in ranges for start in each[::_PIECE_BYTES]]


def checksum(pieces: int, device: Device) -> Program:
    """Reads that many pairs of 64-bit words from the slot "pieces", and writes a word for each to "hashes"."""
    kernel = device.kernel(Source.of("checksum"))
    return Program.of(KernelCall(kernel, LaunchShape(pieces, THREADS, 8 * THREADS), b""), "pieces", "hashes")
