"""Fused models do what random programs with branches, aliases and in-place operations do."""

import itertools
import random

import pytest

torch = pytest.importorskip("torch")

from tests.support.fusion import Wired, fuse, images, prepared

# In these, p, q and r each stand for any variable.
LAYERS = ("s.a({p})", "s.b({p})", "s.m(s.a({p}))", "s.n(s.b({p}))")
STEPS = (
    *("t = s.m(t)", "t = t * s.gain", "t *= s.gain", "t = 1 - t", "t.sub_(s.gain)", "t = t / s.calls.exp()"),
    *("t = t + {q}", "t = {q} + t", "t += {q}", "t.add_({q})", "{q} += t; t = {q}", "t = {q}.add_(t)"),
    *("t = t.relu()", "t.relu_()", "F.leaky_relu(t, 0.3, True)", "t = F.silu(t)", "t = F.dropout(t, 0.5, False)"),
)
OTHERS = (
    *("{r} = {p}", "{r} = {p}.view_as({p})", "{r} = {p}.contiguous()", "{r} = {p}.detach()", "{r} = {p}.to({q})"),
    *("{r} = {p}.flatten(2).unflatten(2, {p}.shape[2:])", "{r} = {p}.clone()", "{r} = {p}.sin()", "{r} = t"),
    *(
        "{p}.mul_(0.5)",
        "{p}[:, :2] = 1",
        "{p}[0] *= -1",
        "F.hardtanh({p}, inplace=True)",
        "torch.sin({q}.cos(), out={p})",
    ),
    *("kept.append({p})", "kept.append({p}[:, 1:])", "kept.append(t)", "s.calls += 0.1", "s.gain.mul_(1.1)"),
    *("s.a.weight.data.mul_(0.9)", "s.m.running_mean.view(2, 4)[0] += 0.1"),
)
CONDITIONS = ("{p}.sum() > 0", "{p}.shape[2] > 5", "flag", "torch.is_grad_enabled()")


def random_program(seed):
    rng = random.Random(seed)

    def line(choices):
        return rng.choice(choices).format(**{name: rng.choice("xyuv") for name in "pqr"})

    lines = ["def wiring(s, x, y, flag, kept):", "u, v, t = x.cos(), y.cos(), x.tanh()"]
    for _ in range(3):
        lines.append(f"t = {line(LAYERS)}")
        for _ in range(rng.randint(1, 4)):
            statement = line(STEPS if rng.random() < 0.6 else OTHERS)
            lines.append(f"if {line(CONDITIONS)}: {statement}" if rng.random() < 0.12 else statement)
        lines.append(line(["{r} = t"]))
    return "\n    ".join([*lines, line(["return t, {p}, {q}"])])


def observed(model, x, y, overlap, flag, has_grad):
    """Returns every tensor that the caller can reach afterwards, and which of them share memory."""
    x, kept = x.clone(), []
    y = x.view_as(x) if overlap else y.clone()
    with torch.set_grad_enabled(has_grad):
        tensors = [*model(x, y, flag, kept), *kept, x, y]
    sharing = [a.untyped_storage() is b.untyped_storage() for a, b in itertools.combinations(tensors, 2)]
    return tensors, sharing, dict(model.state_dict())


@pytest.mark.quick_when(seed=0)
@pytest.mark.seeds(8)
def test_a_random_program(device, seed, caplog):
    source, names = random_program(seed), {"torch": torch, "F": torch.nn.functional}
    exec(compile(source, f"program {seed}", "exec"), names)
    model = prepared(Wired(names["wiring"]), device).requires_grad_(False)
    fused = fuse(model, images(device), images(device), True, [])
    for size, overlap, flag, has_grad in [(6, False, True, False), (7, True, True, False), (4, False, False, seed % 2)]:
        call = *(images(device, (2, 8, size, 6)) for _ in range(2)), overlap, flag, bool(has_grad)
        torch.testing.assert_close(
            observed(fused, *call), observed(model, *call), rtol=1e-10, atol=1e-10, msg=lambda text: f"{text}\n{source}"
        )
    assert "Dynamo failed" not in caplog.text
