"""`pycudnn doctor` shows what is installed, what is wrong with it and how to mend that."""

import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from typer import Exit

import pycudnn
from pycudnn._display.text import say
from pycudnn._gpu import native
from pycudnn.cli._json import JsonFlag, print_json
from pycudnn.cli._probes import Facts, gather

EXAMPLE = "pycudnn doctor --json"
_FORMAT = 1
_STYLES = {"ok": None, "warning": "yellow", "problem": "red"}
# CUDA 13 and this cuDNN dropped everything before Turing.
_TURING = 75
_FIRST_CUDNN_FROM_TURING = (9, 11)


class Check(NamedTuple):
    name: str
    # "ok", "warning" or "problem"
    status: str
    detail: str
    remedy: str = ""


def doctor(as_json: JsonFlag = False) -> None:
    """Check the GPU, the driver, cuDNN and NVRTC, and say how to mend them. Exits with 1 for a problem."""
    facts = gather()
    checks = diagnose(facts)
    ok = all(check.status != "problem" for check in checks)
    versions = {"pycudnn": pycudnn.__version__, "python": platform.python_version()}
    if as_json:
        listed = [check._asdict() for check in checks]
        print_json({"format": _FORMAT, "ok": ok, "versions": versions, "checks": listed, "facts": facts})
    else:
        say(f"pycudnn {versions['pycudnn']}, Python {versions['python']}", "bold")
        for name, value in facts["environment"].items():
            say(f"{name}={value}", "dim")
        for check in checks:
            say(f"{check.status:<7}  {check.name:<12}  {check.detail}", _STYLES[check.status])
            if check.remedy:
                say(f"{'':<21}  {check.remedy}")
        if ok and facts["torch"]:
            say("To see what a model would gain: print(pycudnn.torch.explain(model, *inputs))")
    raise Exit(0 if ok else 1)


def diagnose(facts: Facts) -> list[Check]:
    rules = (_gpus, _libraries, _wheels, _torch, _kernel_cache, _replay, _self_test)
    return [check for rule in rules for check in rule(facts)]


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _is_pre_turing(facts: Facts) -> bool:
    return any(gpu["arch"] < _TURING for gpu in facts["driver"].get("gpus", ()))


def _newest_cuda(facts: Facts) -> int:
    """Returns the newest major version of CUDA that the driver and every GPU can run."""
    if "error" in facts["driver"]:
        return 13
    driver = int(facts["driver"]["cuda"][0])
    return min(driver, 12) if _is_pre_turing(facts) else driver


def _install(facts: Facts) -> str:
    if _newest_cuda(facts) < 12:
        return "Update the driver to one for CUDA 12 or later."
    if _is_pre_turing(facts):
        return "In a new environment, install pycudnn's extra for such a card: pip install '<clone>[pre-turing]'"
    extra = f"cu{min(_newest_cuda(facts), 13)}"
    return f"In a new environment, install a CUDA build of torch or pycudnn's extra: pip install '<clone>[{extra}]'"


def _gpus(facts: Facts) -> Iterator[Check]:
    driver = facts["driver"]
    if "error" in driver:
        hidden = "CUDA_VISIBLE_DEVICES" in facts["environment"]
        remedy = "Check $CUDA_VISIBLE_DEVICES" if hidden else "Install NVIDIA's driver, or give the container a GPU"
        yield Check("GPU", "warning", driver["error"], f"{remedy}. Until then, nothing runs or is timed on a GPU.")
        return
    for index, gpu in enumerate(driver["gpus"]):
        yield Check("GPU", "ok", f"{index}: {gpu['name']}, sm_{gpu['arch']}, {gpu['multiprocessors']} multiprocessors")
    yield Check("driver", "ok", f"for CUDA {_dotted(driver['cuda'])}, {driver['file']}")


def _libraries(facts: Facts) -> Iterator[Check]:
    named = facts["environment"].get("PYCUDNN_LIBRARY")
    for name, found in (("cuDNN", facts["cudnn"]), ("NVRTC", facts["nvrtc"])):
        is_named = name == "cuDNN" and named
        remedy = "Unset $PYCUDNN_LIBRARY, or point it at a libcudnn.so that suits." if is_named else _install(facts)
        if "error" in found:
            yield Check(name, "problem", found["error"], remedy)
            continue
        version = f"{found['version']} for CUDA " if "version" in found else ""
        detail = f"{version}{_dotted(found['cuda'])}, {found['file']}"
        if "error" not in facts["driver"] and found["cuda"][0] > _newest_cuda(facts):
            yield Check(name, "problem", f"{detail}; this driver and GPU take CUDA {_newest_cuda(facts)}", remedy)
        elif name == "cuDNN" and _is_pre_turing(facts) and _numbers(found["version"]) >= _FIRST_CUDNN_FROM_TURING:
            yield Check(name, "problem", f"{detail}; it has dropped the cards before Turing", remedy)
        else:
            yield Check(name, "ok", detail)
    folders = sorted({str(Path(file).parent) for file in facts["self_test"].get("cudnn_files", ())})
    if len(folders) > 1:
        detail = f"its parts load from different folders: {', '.join(folders)}"
        yield Check("cuDNN", "problem", detail, "Take the other copy out of $LD_LIBRARY_PATH, or uninstall it.")


def _wheels(facts: Facts) -> Iterator[Check]:
    packages = facts["packages"]
    yield Check("packages", "ok", ", ".join(f"{name} {each['version']}" for name, each in packages.items()) or "none")
    cudnn_wheels = [name for name in packages if name.startswith("nvidia-cudnn-")]
    if len(cudnn_wheels) > 1:
        torch_cuda = (facts["torch"] or {}).get("cuda")
        wanted = f"nvidia-cudnn-cu{torch_cuda[0] if torch_cuda else min(max(_newest_cuda(facts), 12), 13)}"
        version = f"=={packages[wanted]['version']}" if wanted in packages else ""
        detail = f"{' and '.join(cudnn_wheels)} write the same files, so the one installed last has replaced the other"
        yield Check(
            "packages", "problem", detail, f"pip uninstall {' '.join(cudnn_wheels)}; pip install {wanted}{version}"
        )
    for name, each in packages.items():
        if each["missing_files"]:
            detail = f"{name} lacks {each['missing_files']} of its libraries, as when a conflicting wheel was removed"
            yield Check(
                "packages", "problem", detail, f"pip install --force-reinstall --no-deps {name}=={each['version']}"
            )
    bindings = packages.get("cuda-bindings", {}).get("version", "").partition(".")[0]
    if bindings.isdecimal() and "error" not in facts["driver"] and int(bindings) > facts["driver"]["cuda"][0]:
        yield Check("packages", "problem", f"cuda-bindings {bindings} is newer than the driver", _install(facts))


def _torch(facts: Facts) -> Iterator[Check]:
    torch, ours = facts["torch"], facts["cudnn"]
    reinstall = "Reinstall torch in a new environment, without pycudnn's extras and with no cuDNN in $LD_LIBRARY_PATH."
    if not torch:
        return
    if "error" in torch:
        yield Check("torch", "problem", torch["error"], reinstall)
    elif not torch["cuda"]:
        yield Check("torch", "ok", f"{torch['version']}, without CUDA")
    elif "error" not in ours and torch["file"] not in (None, ours["file"]):
        detail = f"it loads {torch['file']} and pycudnn loads {ours['file']}; the first to load serves both"
        is_named = "PYCUDNN_LIBRARY" in facts["environment"]
        yield Check("torch", "warning", detail, "Unset $PYCUDNN_LIBRARY." if is_named else "Import torch first.")
    elif "error" not in ours and torch["file"] and torch["cuda"][0] != ours["cuda"][0]:
        detail = f"it is built for CUDA {torch['cuda'][0]}, but its cuDNN is for CUDA {ours['cuda'][0]}"
        yield Check("torch", "problem", detail, reinstall)
    else:
        yield Check("torch", "ok", f"{torch['version']} for CUDA {_dotted(torch['cuda'])}, with no other cuDNN")


def _kernel_cache(facts: Facts) -> Iterator[Check]:
    cache = facts["kernel_cache"]
    if "error" in cache:
        remedy = "Set $PYCUDNN_CACHE_DIR to a folder that can; else every process compiles again."
        yield Check("kernel cache", "warning", cache["error"], remedy)
    else:
        yield Check("kernel cache", "ok", cache["folder"])


def _replay(facts: Facts) -> Iterator[Check]:
    if "error" in (replay := facts["replay"]):
        remedy = "Unset $PYCUDNN_NATIVE." if facts["environment"].get("PYCUDNN_NATIVE") == "0" else native.REMEDY
        yield Check("replay", "warning", f"{replay['error']}, so every call takes the host longer", remedy)
    else:
        yield Check("replay", "ok", f"in C, {replay['file']}")


def _self_test(facts: Facts) -> Iterator[Check]:
    test = facts["self_test"]
    remedy = "Mend any problem above first. If there is none, report this with the output of `pycudnn doctor --json`."
    if "error" in test:
        yield Check("self-test", "problem", test["error"], remedy)
        return
    for part, library in (("kernels", "nvrtc"), ("cudnn", "cudnn")):
        result = test[part]
        if "error" in facts[library]:
            yield Check(
                "self-test", "warning", f"{'our kernels were' if part == 'kernels' else 'cuDNN was'} not tested"
            )
        elif "error" in result:
            # Older cuDNNs cannot plan without a GPU, and are none the worse for that.
            is_expected = part == "cudnn" and not test["ran"] and result.get("status") == "unsupported"
            yield Check(
                "self-test", "warning" if is_expected else "problem", result["error"], "" if is_expected else remedy
            )
        else:
            outcome = "ran and matches float64" if test["ran"] else "was built for a described H100; nothing ran"
            yield Check("self-test", "ok", f"{result['candidate']} {outcome}")
