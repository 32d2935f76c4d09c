"""A `Graph` is made of these operations. Each checks its tensors' shapes, and describes itself to cuDNN."""

from pycudnn.cudnn._operations.convolution import Convolution
from pycudnn.cudnn._operations.matmul import Matmul
from pycudnn.cudnn._operations.normalization import Normalization
from pycudnn.cudnn._operations.operation import Operation
from pycudnn.cudnn._operations.pointwise import Pointwise
from pycudnn.cudnn._operations.reduction import Reduction, Statistics
from pycudnn.cudnn._operations.resample import Resample

__all__ = ["Convolution", "Matmul", "Normalization", "Operation", "Pointwise", "Reduction", "Resample", "Statistics"]
