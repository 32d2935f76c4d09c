"""Calls the public function that a problem stands for."""

import pycudnn
from tests.support.oracle import geometry_of


def call_function(problem, operands, **keywords):
    """Calls the public function on arrays by name, with outputs as `out`. Returns the outputs by name."""
    keywords |= geometry_of(problem)
    given = operands.get
    if problem.direction == "forward":
        keywords |= {"activation": problem.activation, "negative_slope": problem.negative_slope}
        keywords["residual"] = given("residual")
    if problem.direction == "forward" and not problem.transposed:
        return {"y": pycudnn.conv(given("x"), given("w"), given("bias"), out=given("y"), **keywords)}
    keywords["output_padding"] = problem.output_padding
    if problem.direction == "forward":
        return {"y": pycudnn.conv_transpose(given("x"), given("w"), given("bias"), out=given("y"), **keywords)}
    keywords["transposed"] = problem.transposed
    if problem.direction == "backward_data":
        return {"dx": pycudnn.conv_backward_data(given("dy"), given("w"), problem.x_shape, out=given("dx"), **keywords)}
    if problem.direction == "backward_filter":
        return {
            "dw": pycudnn.conv_backward_filter(given("x"), given("dy"), problem.w_shape, out=given("dw"), **keywords)
        }
    out = (given("dx"), given("dw"), given("db"))
    gradients = pycudnn.conv_backward(given("dy"), given("x"), given("w"), problem.need, out=out, **keywords)
    return {name: gradient for name, gradient in gradients._asdict().items() if gradient is not None}
