"""`explain` measures where a model's step goes, and what pycudnn would gain on it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pycudnn.torch._explain.report import Report


def explain(model: Any, /, *inputs: Any, **keywords: Any) -> "Report":
    """Runs `model(*inputs, **keywords)`, backward too in training mode, with torch's kernels and with pycudnn's.

    The report has a row for each convolution and norm, the places where the layout changes, and the time of the whole
    step. Print it, or show it in a notebook. The model, the inputs, the random state and the state of `enable` are
    left as they were. Unless the model is on a GPU, the report has the choices for an H100, and no times.
    """
    # Most programs never call this, and its tables and pages take a while to import.
    from pycudnn.torch._explain.measuring import report_on

    return report_on(model, inputs, keywords)
