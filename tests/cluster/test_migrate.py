import asyncio

import pytest

from map_server.backup import restore
from tests.compatibility.fixtures import FEATURES_FILE, HERE, SETTINGS, feature
from tests.support.process import mapnode


@pytest.mark.parametrize("archive", sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name)
async def test_every_features_data_moves_from_sqlite(start_node, tmp_path, database, archive):
    restore(archive, folder := tmp_path / "data")
    moved = await asyncio.to_thread(mapnode, "migrate", "--data", folder, "--database", database)
    again = await asyncio.to_thread(mapnode, "migrate", "--data", folder, "--database", database, check=False)

    assert "Copied and verified" in moved.stderr and "already holds" in again.stderr
    node = await start_node(folder=folder, database=database, **SETTINGS)
    for name in (folder / FEATURES_FILE).read_text().split():
        await feature(name).check(node)
