import pytest

from tests.integrations.flower.app_folder import AppFolder


@pytest.fixture
def app(tmp_path):
    return AppFolder(tmp_path / "app")
