"""The thin layer has cuDNN's graph API, its fixed-function convolutions, and in `raw` its whole C interface.

Strides count elements. They are copied, and only the copy is ever changed.
"""

from pycudnn._core.strides import fix_size_one_dim_stride
from pycudnn.cudnn import raw
from pycudnn.cudnn._descriptors import ConvolutionDescriptor, FilterDescriptor, TensorDescriptor
from pycudnn.cudnn._engines import Engine
from pycudnn.cudnn._graph import Graph
from pycudnn.cudnn._handle import Algorithm, Handle
from pycudnn.cudnn._library import version
from pycudnn.cudnn._operations import Convolution, Matmul, Normalization, Pointwise, Reduction, Resample, Statistics
from pycudnn.cudnn._plans import Plan
from pycudnn.cudnn._status import CudnnError
from pycudnn.cudnn._tensor import Tensor

__all__ = [
    "Algorithm",
    "Convolution",
    "ConvolutionDescriptor",
    "CudnnError",
    "Engine",
    "FilterDescriptor",
    "Graph",
    "Handle",
    "Matmul",
    "Normalization",
    "Plan",
    "Pointwise",
    "Reduction",
    "Resample",
    "Statistics",
    "Tensor",
    "TensorDescriptor",
    "fix_size_one_dim_stride",
    "raw",
    "version",
]
