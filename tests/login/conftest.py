import pytest
from support.issuer import Issuer


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer
