from unittest import mock

import pytest

from pycudnn._cuda import context, driver


@pytest.mark.parametrize(
    ("arch", "version", "expected"),
    [(90, (12, 3), True), (100, (13, 0), True), (90, (12, 2), False), (89, (13, 0), False)],
)
def test_kernels_start_early_only_where_a_graph_can_capture_that(arch, version, expected):
    with mock.patch.object(driver, "version", return_value=version):
        assert driver.can_start_early(arch) is expected


def test_the_thin_layer_asks_an_old_driver_for_no_context():
    with mock.patch.object(driver, "version", return_value=(11, 8)):
        assert context.current_context() is None
