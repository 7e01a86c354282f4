import pytest
from support.helpers import SESSION
from support.shopkeeper import Shop


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def service(simple):
    service = simple.service()
    await service.create_session(**SESSION)
    return service
