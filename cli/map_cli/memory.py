"""`mapnode memory`."""

from map_cli.common import group

app = group("Search, fill, export and import agents' memory.")
