"""A twice-differentiable convolution for a tiny autograd on CuPy, and a gradient penalty through it."""

import cupy
import numpy as np

import pycudnn

GEOMETRY = {"padding": 1, "groups": 4}


class Variable:
    """`pullback` takes the gradient with respect to this value, and returns those of its parents."""

    def __init__(self, value, parents=(), pullback=None):
        self.value, self.parents, self.pullback = value, parents, pullback


def grad(node, leaf, seed):
    """The gradient as a Variable, so that it can be differentiated in its turn. None stands for zero."""
    if node is leaf or not node.parents:
        return seed if node is leaf else None
    paths = zip(node.parents, node.pullback(seed), strict=True)
    terms = [term for parent, part in paths if part and (term := grad(parent, leaf, part))]
    if not terms:
        return None
    return Variable(sum(term.value for term in terms), terms, lambda seed: [seed] * len(terms))


def conv(x, w):
    return Variable(pycudnn.conv(x.value, w.value, **GEOMETRY), (x, w), lambda dy: conv_backward(dy, x, w))


def conv_backward(dy, x, w):
    operands = dy.value, x.value, w.value
    dx, dw, _ = pycudnn.conv_backward(*operands, need=(True, True, False), **GEOMETRY)

    def second(**cotangent):
        results = pycudnn.conv_double_backward(*operands, **cotangent, **GEOMETRY)
        return [None if result is None else Variable(result) for result in results]

    return (
        Variable(dx, (dy, x, w), lambda ddx: second(ddx=ddx.value)),
        Variable(dw, (dy, x, w), lambda ddw: second(ddw=ddw.value)),
    )


def penalty_and_gradient(x, w):
    """With a loss of |y|^2 / 2, the penalty is |dx|^2 / 2. Each is its own seed."""
    x, w = Variable(x), Variable(w)
    y = conv(x, w)
    dx = grad(y, x, y)
    return float((dx.value**2).sum()) / 2, grad(dx, w, dx).value


rng = np.random.default_rng(0)
x, w, direction = (cupy.asarray(rng.standard_normal(shape)) for shape in ((2, 4, 6, 6), (4, 1, 3, 3), (4, 1, 3, 3)))
slope = float((penalty_and_gradient(x, w)[1] * direction).sum())
ahead, behind = (penalty_and_gradient(x, w + step * direction)[0] for step in (1e-5, -1e-5))
np.testing.assert_allclose(slope, (ahead - behind) / 2e-5, rtol=1e-6)
print(f"the penalty's slope is {slope:.6g}, as finite differences say")
