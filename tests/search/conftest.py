import pytest

from tests.problems import GAUSSIAN_METHODS


@pytest.fixture(params=GAUSSIAN_METHODS)
def make_method(request):
    """A factory of each Gaussian method, for the number of variables that are not categorical."""
    return GAUSSIAN_METHODS[request.param]
