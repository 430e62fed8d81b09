"""`mapnode peer` and `mapnode key`."""

from map_cli.common import group

app = group("Pair with other systems, and choose what they see.")
keys = group("The key that this system signs with.")
