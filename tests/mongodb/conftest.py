import os
import shutil
from contextlib import closing

import pytest

from support.dedicated import dedicated, dedicated_lease  # noqa: F401
from support.leases import open_lease

ODD_PASSWORD = "p@ss w/\"ord' $HOME é"


@pytest.fixture(autouse=True, scope="session")
def has_the_program():
    if os.environ.get("SEAMKIT_BINARIES") == "path" and not shutil.which("mongod"):
        pytest.skip("`mongod` is not on PATH")


@pytest.fixture(scope="session")
def whole_server(tmp_path_factory):
    table = {"database": "shop", "user": "sh@p", "password": ODD_PASSWORD, "faults": True}
    with dedicated_lease(tmp_path_factory.mktemp("whole"), "mongodb", table) as lease:
        yield lease


@pytest.fixture
def shared(servers, tmp_path):
    with closing(open_lease(servers("mongodb"), tmp_path, "mongodb")) as lease:
        yield lease


@pytest.fixture(params=["shared", "dedicated"])
def lease(request):
    return request.getfixturevalue(request.param)
