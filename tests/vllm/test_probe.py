import pytest

from tests.drills.probed import serve_whatever_befalls_the_probe
from tests.support.install_vllm import NEWEST

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]


def test_the_probe_names_a_request_and_vllm_serves_whatever_befalls_it(tmp_path):
    serve_whatever_befalls_the_probe(tmp_path, NEWEST)
