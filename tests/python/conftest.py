import pytest

import gpurdma


@pytest.fixture(scope="session")
def daemons():
    first = gpurdma.Daemon("127.0.0.1:0", arguments=["--verbs", "no"])
    second = gpurdma.Daemon("127.0.0.1:0", first.key_file, ["--verbs", "no"])
    yield first, second
    second.close()
    first.close()


@pytest.fixture
def near(daemons):
    with daemons[0].client() as client:
        yield client


@pytest.fixture
def far(daemons):
    with daemons[1].client() as client:
        yield client
