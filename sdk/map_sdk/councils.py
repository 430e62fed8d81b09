"""`client.councils`."""

from map_sdk.client import Namespace


class Councils(Namespace):
    pass
