"""Says which of cuDNN's methods keep the promise: float32 means float32, and 16-bit types are summed in it."""

from typing import NamedTuple

from pycudnn._conv.families.cudnn.knobs import KNOBS
from pycudnn._conv.task import Task
from pycudnn._core.dtypes import ITEMSIZE
from pycudnn._engine.candidate import Objection, Reason
from pycudnn.cudnn import Engine

_SPLIT_K = list(KNOBS).index("SPLIT_K")

# What engines do that none of their numerical notes admits, as measured on cuDNN 9.19.
_UNNOTED_WINOGRAD = {("backward_filter", 17)}
_UNNOTED_NARROW_SUMS = {("backward_data", 2), ("backward_filter", 61)}
_NARROW_SUMS_WHEN_SPLIT = {("backward_filter", 47)}
# A kernel for 7x7 float16 stems. It is noted as summing narrowly, like its filter gradient, but only that one does.
_STEM_ENGINE = ("forward", 63)
# Not every version notes that these hand the work to cuBLAS.
_CUBLAS_ENGINES = {("forward", 58), ("backward_data", 63), ("backward_filter", 62)}


class Method(NamedTuple):
    # Each applies only to the dtypes that it can apply to.
    tf32: bool = False
    fft: bool = False
    winograd: bool = False
    narrow_inputs: bool = False
    narrow_sums: bool = False


def method_by_notes(engine: Engine) -> Method:
    notes = engine.notes
    return Method(
        tf32="tensor_core" in notes,
        fft="fft" in notes,
        winograd=any(note.startswith("winograd") for note in notes),
        narrow_inputs="down_convert_inputs" in notes,
        narrow_sums="reduced_precision_reduction" in notes,
    )


def method_of_engine(engine: Engine, direction: str) -> Method:
    """Returns the method of a bare convolution's engine, as measured. Other graphs number theirs in another way."""
    noted, key = method_by_notes(engine), (direction, engine.index)
    is_split = engine.knobs.get(_SPLIT_K, 1) != 1
    return noted._replace(
        winograd=noted.winograd or key in _UNNOTED_WINOGRAD,
        narrow_sums=(noted.narrow_sums and key != _STEM_ENGINE)
        or key in _UNNOTED_NARROW_SUMS
        or (is_split and key in _NARROW_SUMS_WHEN_SPLIT),
    )


def may_hide_narrow_sums(task: Task) -> bool:
    """Returns whether a fixed-function algorithm may run one of the engines above, which sum in 16 bits."""
    narrow_data_gradient = task.direction == "backward_data" and task.dtype == "float16"
    return ITEMSIZE[task.dtype] == 2 and (task.direction == "backward_filter" or narrow_data_gradient or task.taps == 1)


def is_stem_engine(engine: Engine, direction: str) -> bool:
    return (direction, engine.index) == _STEM_ENGINE


def calls_cublas(engine: Engine, direction: str) -> bool:
    return "cublaslt_dependency" in engine.notes or (direction, engine.index) in _CUBLAS_ENGINES


def may_sum_narrowly(engine: Engine, task: Task, workspace_bytes: int) -> bool:
    """Returns whether the engine may have cuBLAS split a sum and add the parts in 16 bits. That takes a workspace."""
    if ITEMSIZE[task.dtype] != 2 or not calls_cublas(engine, task.direction):
        return False
    # For a contiguous filter gradient the workspace holds a dw for each sample, and its size shows their type.
    is_per_sample = task.direction == "backward_filter" and not task.channels_last and task.batch > 1
    in_float32 = 4 <= workspace_bytes / (task.batch * task.w.size) < 5 and task.x.size > task.batch * task.x_channels
    return workspace_bytes > 0 and not (is_per_sample and in_float32)


def objection(method: Method, task: Task) -> Objection | None:
    """Returns what no option makes acceptable."""
    if method.narrow_inputs:
        return Objection(Reason.PRECISION, "rounds its inputs to a narrower type")
    if ITEMSIZE[task.dtype] == 2 and method.narrow_sums:
        return Objection(Reason.PRECISION, "adds partial sums in 16 bits")
    if ITEMSIZE[task.dtype] == 2 and method.winograd:
        return Objection(Reason.PRECISION, "keeps Winograd transforms in 16 bits")
    return None


def needs_tf32(method: Method, outer: Task, inner: Task) -> str | None:
    """Returns why the method is acceptable only under `allow_tf32`, where `inner` is computed in place of `outer`."""
    if inner.dtype != "float32":
        return None
    if method.winograd:
        return "Winograd transforms lose up to as much as TF32"
    # 16-bit values that were widened fit TF32 exactly, unless they are transformed first.
    fits = ITEMSIZE[outer.dtype] == 2 and not method.fft
    return "rounds to TF32" if method.tf32 and not fits else None
