"""`client.trajectory`."""

from map_sdk.client import Namespace


class Trajectory(Namespace):
    pass
