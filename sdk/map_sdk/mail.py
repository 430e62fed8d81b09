"""`client.mail`."""

from map_sdk.client import Namespace


class Mail(Namespace):
    pass
