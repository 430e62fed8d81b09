"""`client.memory`."""

from map_sdk.client import Namespace


class Memory(Namespace):
    pass
