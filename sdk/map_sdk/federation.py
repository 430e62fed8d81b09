"""`client.federation`."""

from map_sdk.client import Namespace


class Federation(Namespace):
    pass
