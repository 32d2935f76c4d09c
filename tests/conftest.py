import os
from contextlib import closing
from itertools import filterfalse

import pytest
from hypothesis import settings

# JAX would otherwise take most of a GPU that other tests share.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.gpu_fixtures", "tests.support.targets"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, a test that needs a GPU")
    parser.addoption("--seeds", type=float, default=1.0, help="scale the number of random problems by this factor")


def pytest_configure(config):
    config.addinivalue_line("markers", "seeds(count, gpu=count): run the test with that many values of `seed`")
    config.addinivalue_line("markers", "quick: the sample of the GPU tests that runs in four minutes on 16 cores")
    config.addinivalue_line("markers", "quick_when(**values): quick where each named parameter has such a value")
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "needs_memory: may be skipped on a small GPU, even with --require-gpu")


def _seed_count(node, on_gpu):
    marker = node.get_closest_marker("seeds")
    count = marker.kwargs.get("gpu", marker.args[0]) if on_gpu else marker.args[0]
    return max(round(count * node.config.getoption("--seeds")), 1)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", range(max(_seed_count(metafunc.definition, on_gpu) for on_gpu in (False, True))))


def _has_a_spare_seed(item):
    on_gpu = item.get_closest_marker("gpu")
    return item.get_closest_marker("seeds") and item.callspec.params["seed"] >= _seed_count(item, on_gpu)


def pytest_collection_modifyitems(config, items):
    """The host and the GPU each keep their own number of seeds."""
    config.hook.pytest_deselected(items=list(filter(_has_a_spare_seed, items)))
    items[:] = filterfalse(_has_a_spare_seed, items)


def pytest_itemcollected(item):
    """Only a case that needs a GPU is quick. `quick_when` may be given more than once, and takes tuples of values."""
    if not item.get_closest_marker("gpu"):
        item.own_markers = [marker for marker in item.own_markers if marker.name != "quick"]
        return
    for marker in item.iter_markers("quick_when"):
        wanted = {name: each if isinstance(each, tuple) else (each,) for name, each in marker.kwargs.items()}
        if all(item.callspec.params[name] in values for name, values in wanted.items()):
            item.add_marker(pytest.mark.quick)
            return


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Tests leave the user's store alone, and the kernel cache too unless they are pointed at one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYCUDNN_CACHE_DIR", os.environ.get("PYCUDNN_CACHE_DIR") or str(tmp_path_factory.mktemp("cache")))
        patch.delenv("PYCUDNN_STORE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def calls_wait_for_their_kernels():
    from tests.support.building import without_a_builder

    with without_a_builder():
        yield


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """A process under AddressSanitizer, whose cuDNN is the version-6 stand-in that computes on the host."""
    from tests.support.workers import Worker, build_cudnn6, build_sanitized_replay, sanitizer_environment

    library = build_cudnn6(tmp_path_factory.mktemp("cudnn6"), on_host=True)
    replay = {"PYCUDNN_NATIVE": "1", "PYCUDNN_TEST_REPLAY": build_sanitized_replay(tmp_path_factory.mktemp("replay"))}
    with closing(Worker(PYCUDNN_LIBRARY=library, **replay, **sanitizer_environment())) as worker:
        yield worker
