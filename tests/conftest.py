import pytest

from chiasm_engine.kernels.native.library import best_library


@pytest.fixture(scope="session")
def native_library():
    return best_library()
