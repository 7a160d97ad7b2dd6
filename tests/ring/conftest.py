import pytest
from ring_world import World


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    started = {ranks: World(ranks, tmp_path_factory.mktemp("ring")) for ranks in (2, 3, 4)}
    yield started
    for world in started.values():
        world.stop()


@pytest.fixture(params=[2, 3, 4], ids="{} ranks".format)
def world(request, worlds):
    return worlds[request.param]
