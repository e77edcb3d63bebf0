"""A `compose` service is never reset, so a sweep takes only one that stores nothing."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

SWEEPS = """
    from contextlib import suppress
    from urllib.request import urlopen

    import pytest

    @pytest.mark.parametrize("key", ["search", "renderer"])
    def test_sweep(request, fault_sweep, key):
        service = request.getfixturevalue(key)
        for fault in fault_sweep(service):
            with fault, suppress(OSError):
                urlopen(service.url, timeout=30).close()
"""


@pytest.fixture
def site():
    """A running server, which stands in for the container as a bridge."""
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_sweep_refuses_a_service_that_may_store_something(project, site):
    project.configure("""
        [tool.seamkit.services]
        search = { type = "compose", port = 80, faults = true }
        renderer = { type = "compose", port = 80, faults = true, stateless = true }
    """)
    project.write("test_it.py", SWEEPS)
    result = project.pytest(env={"SEAMKIT_SEARCH_URL": site, "SEAMKIT_RENDERER_URL": site})
    result.assert_outcomes(passed=1, failed=1, warnings=0)
    result.stdout.fnmatch_lines(["*ERR_SWEEP_CANNOT_RESTORE: search cannot be put back*"])
