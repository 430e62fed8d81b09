import pytest

from map_gateway.keys import Identity
from tests.support.federation import pair


@pytest.fixture
async def systems(start_node):
    """alpha and beta, paired, each showing everything. beta dials."""
    alpha, beta = await start_node(system_id="alpha"), await start_node(system_id="beta")
    await pair(alpha, beta)
    return alpha, beta


@pytest.fixture
def identity(tmp_path):
    """A system's key, made ahead of its node."""

    def of(name):
        (tmp_path / name).mkdir(exist_ok=True)
        return Identity.load(tmp_path / name / "federation.key")

    return of


@pytest.fixture
def start_system(start_node, identity, tmp_path):
    """`await start_system("alpha", peers={"beta": {...}})`: declared peers, with their keys filled in."""

    async def start(name, *extensions, peers, federation=None, **settings):
        identity(name)
        declared = [{"system_id": peer, "public_key": identity(peer).public_key} | more for peer, more in peers.items()]
        section = {"peers": declared, "exposure": {"agents": {"expose": "all"}}} | (federation or {})
        return await start_node(*extensions, folder=tmp_path / name, system_id=name, federation=section, **settings)

    return start
