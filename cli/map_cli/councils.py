"""`mapnode council`."""

from map_cli.common import group

app = group("Form councils, and see their work.")
