import os

import pytest

from tests.websocket.certificates import TlsAuthority, without_proxies
from tests.websocket.ends import Ends


@pytest.fixture(autouse=True)
def _no_proxy_of_this_machine(monkeypatch):
    for name in os.environ.keys() - without_proxies().keys():
        monkeypatch.delenv(name)


@pytest.fixture
def authority(tmp_path, monkeypatch, _no_proxy_of_this_machine):
    """An authority that this process trusts."""
    made = TlsAuthority(tmp_path / "tls")
    monkeypatch.setenv("SSL_CERT_FILE", str(made.path))
    return made


@pytest.fixture
def ends(authority):
    return Ends(authority)
