"""The stride-mutation suite feeds any convolution the same layers in many kinds of storage."""

from pycudnn.testing._cases import stride_cases
from pycudnn.testing._report import Report, check_strides
from pycudnn.testing._running import Case, Outcome
from pycudnn.testing._storage import Storage

__all__ = ["Case", "Outcome", "Report", "Storage", "check_strides", "stride_cases"]
