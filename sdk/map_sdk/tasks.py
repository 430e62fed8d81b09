"""`client.tasks`."""

from map_sdk.client import Namespace


class Tasks(Namespace):
    pass
