from contextlib import closing

import pytest

from tests.support.workers import Worker, build_cudnn6, build_sanitized_replay, sanitizer_environment


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """A process under AddressSanitizer, whose cuDNN is the version-6 stand-in that computes on the host."""
    library = build_cudnn6(tmp_path_factory.mktemp("cudnn6"), on_host=True)
    replay = {"PYCUDNN_NATIVE": "1", "PYCUDNN_TEST_REPLAY": build_sanitized_replay(tmp_path_factory.mktemp("replay"))}
    with closing(Worker(PYCUDNN_LIBRARY=library, **replay, **sanitizer_environment())) as worker:
        yield worker
