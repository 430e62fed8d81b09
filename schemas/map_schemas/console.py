"""Signing a browser in, without a lasting token passing through its address bar."""

from map_schemas.admin import CreatedToken
from map_schemas.base import Empty, Id, Wire
from map_schemas.capabilities import ANYONE, QUERY
from map_schemas.method import Method


class Ticket(Wire):
    ticket: str
    expires_at: int

    def __repr__(self) -> str:
        return f"Ticket(expires_at={self.expires_at}, ...)"


class RedeemParams(Wire):
    ticket: Id


ISSUE_TICKET = Method("x-console/ticket", Empty, Ticket, QUERY, "Make a ticket that signs one browser tab in.")
REDEEM_TICKET = Method("x-console/redeem", RedeemParams, CreatedToken, ANYONE, "Exchange a ticket for a token, once.")
SIGN_OUT = Method("x-console/sign-out", Empty, Empty, QUERY, "Revoke the caller's token, if a ticket gave it.")
