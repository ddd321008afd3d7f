from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def data():
    """The folder of public example files, which is not part of the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the public example files are not at {SHARED_DATA}")
    return SHARED_DATA
