"""Peers come and go: by invite, by the settings, and by the operator's word."""

from __future__ import annotations

import secrets
import socket
import ssl
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from msgspec import DecodeError, Struct, json, msgpack, structs

from map_gateway import records
from map_gateway.keys import Pin, fingerprint, from_text, key_id, to_text
from map_gateway.records import PeerRecord, audit
from map_gateway.roster import NOTHING, Peer
from map_gateway.settings import PeerSettings, url_problem
from map_schemas import federation as wire
from map_schemas.addresses import GATEWAY, remote_id
from map_schemas.agents import Profile
from map_schemas.base import Id, Text
from map_schemas.errors import (
    AlreadyExists,
    FederationAuthFailed,
    FederationUnavailable,
    InvalidParams,
    InvalidState,
    SystemNotFound,
)
from map_schemas.local import is_loopback
from map_server.directory.agents import remove as remove_agent
from map_server.directory.agents import to_wire
from map_server.directory.records import AgentRecord, load_agent, save_agent
from map_server.problems import SetupError
from map_server.storage.transaction import Transaction

if TYPE_CHECKING:
    from map_gateway.gateway import Gateway

WELL_KNOWN = "/.well-known/map"
_PREFIX = "mapinvite1_"
_LONGEST_PAGE = 2**20


class Invite(Struct, array_like=True):
    """`key` and `certificate` are fingerprints. With `only_certificate`, no public authority is trusted beside it."""

    endpoint: Text
    system_id: wire.SystemName
    key: Id
    certificate: Id | None
    only_certificate: bool
    expires_at: int
    secret: Id

    def names_key(self, public_key: str) -> bool:
        return self.key == fingerprint(from_text(public_key))

    def text(self) -> str:
        return _PREFIX + to_text(msgpack.encode(self))

    @classmethod
    def read(cls, text: str) -> Invite:
        text = "".join(text.split()).strip("'\"")  # Mail and chat wrap long lines.
        try:
            return msgpack.decode(from_text(text.removeprefix(_PREFIX)), type=cls)
        except (DecodeError, ValueError):
            raise InvalidParams("this is not a whole invite; copy all that `mapnode peer invite` printed") from None


class _Invited(Struct):
    name: str
    exposure: wire.Exposure
    used_by: tuple[str, str] | None = None


async def invite(gateway: Gateway, params: wire.InviteParams) -> wire.InviteResult:
    gateway.require_own_key()
    settings, endpoint, warning = gateway.node.settings, gateway.node.listener.url, None
    if settings.public_url:
        endpoint = settings.public_url
    elif is_loopback(settings.host):
        warning = (
            "This node listens only on loopback, so only a node on this machine can join. For any other, start it "
            "with --host 0.0.0.0 --tls --public-url wss://HOST:PORT/map, or have the other side invite this one."
        )
    else:
        parts = urlsplit(endpoint)
        if is_loopback(parts.hostname or ""):
            endpoint = f"{parts.scheme}://{socket.gethostname()}:{parts.port}/map"
        warning = f"No --public-url is set, so the invite points to {endpoint}."
    if problem := url_problem(endpoint):
        raise InvalidState(f"no peer could dial this node: {problem}, with --public-url")
    if params.name == gateway.id:
        raise InvalidParams(f"{params.name!r} is this system's own id; give the name of the one that is to join")
    certificate = gateway.certificate and fingerprint(ssl.PEM_cert_to_DER_cert(gateway.certificate))
    only = not (settings.tls_cert or settings.behind_proxy)
    key, expires_at = fingerprint(from_text(gateway.identity.public_key)), gateway.clock() + params.ttl_ms
    made = Invite(endpoint, gateway.id, key, certificate, only, expires_at, secrets.token_urlsafe(24))
    invited = _Invited(params.name, params.exposure or wire.Exposure())

    def store(tx: Transaction) -> None:
        row = (fingerprint(made.secret.encode()), expires_at, json.encode(invited))
        tx.run("INSERT INTO federation_invites VALUES (?, ?, ?)", *row)
        audit(tx, "invited", params.name, f"with exposure {json.encode(invited.exposure).decode()}")

    await gateway.store.write(store)
    exposure = records.merged(records.merged(NOTHING, gateway.roster.policy.exposure), invited.exposure)
    return wire.InviteResult(made.text(), endpoint, expires_at, exposure, warning)


def redeem(tx: Transaction, gateway: Gateway, secret: str, system_id: str, public_key: str) -> None:
    """Pin the system that shows an invite's secret. It alone may show it again, in case the answer was lost."""
    digest = fingerprint(secret.encode())
    blob = tx.value("SELECT record FROM federation_invites WHERE digest = ? AND expires_at > ?", digest, tx.now)
    invited = None if blob is None else json.decode(blob, type=_Invited)
    if invited is None or invited.used_by not in (None, (system_id, public_key)):
        raise FederationAuthFailed("the invite has expired, has been used, or is not this system's; ask for a new one")
    if invited.used_by is None:
        _pair(tx, gateway, PeerRecord(system_id, invited.name, pins=[Pin(public_key)], exposure=invited.exposure))
        invited.used_by = (system_id, public_key)
        tx.run("UPDATE federation_invites SET record = ? WHERE digest = ?", json.encode(invited), digest)


async def join(gateway: Gateway, params: wire.JoinParams) -> str:
    """Pair with the maker of an invite, and keep the connection as the link. Gives its system id."""
    gateway.require_own_key()
    made = Invite.read(params.invite)
    if made.system_id == gateway.id:
        raise InvalidParams(f"the invite is from {gateway.id!r}, which is this system's id; join on the other node")
    if problem := url_problem(made.endpoint):
        raise InvalidParams(f"the invite cannot be used: {problem}")
    record = PeerRecord(made.system_id, params.name or made.system_id, endpoint=made.endpoint)
    record.exposure = params.exposure or wire.Exposure()
    for peer in gateway.roster.peers.values():
        _check_free(peer.record, record)
        if peer.id == made.system_id and peer.record.pins and gateway.links.is_up(peer.id):
            raise AlreadyExists(f"this system is paired with {peer.id!r} already")
    if made.certificate and made.endpoint.startswith("wss:"):
        record.certificate, record.only_certificate = await _fetch_certificate(made), made.only_certificate
    candidate = Peer(record, gateway.settings, gateway.roster.policy.exposure)
    pipe, terms, hello, shows = await gateway.links.dial(candidate, made)
    record.pins = [Pin(hello.public_key)]
    try:
        await gateway.store.write(_pair, gateway, record)
    except BaseException:
        pipe.close(1000, "")
        raise
    await gateway.links.adopt(pipe, terms, shows)
    return record.system_id


async def _fetch_certificate(made: Invite) -> str:
    """The certificate that the invite's fingerprint stands for. Nothing else from this unverified page is used."""
    import httpx

    url, page = f"https://{urlsplit(made.endpoint).netloc}{WELL_KNOWN}", b""
    try:
        async with httpx.AsyncClient(verify=False, trust_env=False) as client, client.stream("GET", url) as response:
            async for part in response.aiter_raw():
                if len(page := page + part) > _LONGEST_PAGE:
                    break
    except httpx.HTTPError as error:
        raise FederationUnavailable(f"cannot reach {made.endpoint}: {error or type(error).__name__}") from None
    try:
        certificate = ssl.PEM_cert_to_DER_cert(json.decode(page)["certificate"])
    except (ValueError, KeyError, TypeError, AttributeError):
        certificate = b""
    if fingerprint(certificate) != made.certificate:
        raise FederationAuthFailed(f"the certificate of {made.endpoint} is not the invite's; ask for a new invite")
    return ssl.DER_cert_to_PEM_cert(certificate)


def _check_free(existing: PeerRecord, new: PeerRecord) -> None:
    names = {existing.system_id, existing.name} & {new.system_id, new.name}
    if names and (existing.system_id, existing.name) != (new.system_id, new.name):
        raise AlreadyExists(f"{names.pop()!r} is already a peer's id or name; remove that peer, or choose another name")


def _pair(tx: Transaction, gateway: Gateway, record: PeerRecord) -> None:
    if gateway.id in (record.system_id, record.name):
        raise AlreadyExists(f"both systems would be called {gateway.id!r}; start one with another --system-id")
    for existing in records.load_peers(tx):
        _check_free(existing, record)
        if existing.system_id == record.system_id:  # Paired again: its handles and its queue go on.
            record.secret, record.node = existing.secret, existing.node
            record.exposure = records.merged(existing.exposure, record.exposure)
            record.declared_exposure = existing.declared_exposure
    record.paired = True
    records.save_peer(tx, record)
    audit(tx, "paired", record.system_id, f"as {record.name}, with the key {key_id(record.pins[-1].public_key)}")
    _settle_gateway(tx, gateway)


def remove(tx: Transaction, gateway: Gateway, system_id: str) -> None:
    record = records.load_peer(tx, system_id)
    withdraw_invites(tx, {system_id, record.name})
    _forget(tx, gateway, record)
    _settle_gateway(tx, gateway)


def withdraw_invites(tx: Transaction, names: set[str]) -> bool:
    """Whether there was an unused invite for any of these names."""
    found = False
    for digest, blob in tx.all("SELECT digest, record FROM federation_invites WHERE expires_at > ?", tx.now):
        invited = json.decode(blob, type=_Invited)
        if invited.name in names and invited.used_by is None:
            tx.run("DELETE FROM federation_invites WHERE digest = ?", digest)
            audit(tx, "withdrawn", invited.name, "an unused invite")
            found = True
    return found


def _forget(tx: Transaction, gateway: Gateway, record: PeerRecord) -> None:
    system_id = record.system_id
    with gateway.outbox.open(tx) as queues:
        queues.abandon(system_id, SystemNotFound.code, f"the peer {system_id!r} was removed")
    tx.run("DELETE FROM federation_peers WHERE system_id = ?", system_id)
    prefix = remote_id(system_id, "")
    tx.run(f"DELETE FROM federation_guests WHERE substr(id, 1, {len(prefix)}) = ?", prefix)
    tx.signal(records.PEERS, structs.replace(record, removed=True))
    if record.node is not None:
        tx.emit(wire.DISCONNECTED_EVENT, {"systemId": system_id, "reason": "the peer was removed"}, source=GATEWAY)
    audit(tx, "removed", system_id, f"known as {record.name}")


def expose(tx: Transaction, system_id: str | None, params: wire.ExposeParams) -> None:
    holder = records.load_policy(tx) if system_id is None else records.load_peer(tx, system_id)
    holder.exposure = records.merged(wire.Exposure() if params.reset else holder.exposure, params.exposure)
    records.save_peer(tx, holder) if isinstance(holder, PeerRecord) else records.save_policy(tx, holder)
    audit(tx, "exposure", system_id, json.encode(holder.exposure).decode())


def apply_settings(tx: Transaction, gateway: Gateway) -> None:
    """Bring the stored peers in line with the settings. What has not changed there keeps the operator's changes."""
    settings, policy = gateway.settings, records.load_policy(tx)
    if settings.exposure != (policy.declared_exposure or wire.Exposure()):
        policy.exposure = policy.declared_exposure = settings.exposure
        records.save_policy(tx, policy)
        audit(tx, "exposure", None, f"from the settings: {json.encode(policy.exposure).decode()}")
    stored = {record.system_id: record for record in records.load_peers(tx)}
    for declared in settings.peers:
        _declare(tx, stored.pop(declared.system_id, None), declared)
    for record in stored.values():
        if not record.paired:
            _forget(tx, gateway, record)
    direct = {record.system_id for record in records.load_peers(tx)} - {p.system_id for p in settings.peers if p.via}
    for declared in settings.peers:
        if declared.via is not None and declared.via not in direct:
            raise SetupError(
                f"the peer {declared.system_id!r} is reached via {declared.via!r}, which is no direct peer"
            )
    _settle_gateway(tx, gateway)


def _declare(tx: Transaction, record: PeerRecord | None, declared: PeerSettings) -> None:
    if record is None:
        record = PeerRecord(declared.system_id, declared.system_id)
        audit(tx, "declared", record.system_id, "in the settings")
    if declared.public_key is None and not record.paired:
        record.pins = []
    elif declared.public_key is not None and all(pin.public_key != declared.public_key for pin in record.pins):
        record.pins = [Pin(declared.public_key)]
        audit(tx, "key", record.system_id, f"pinned from the settings: {key_id(declared.public_key)}")
    if declared.require_signature and not record.pins:
        raise SetupError(
            f"the peer {record.system_id!r} in [federation] needs a `public_key`, which `mapnode key show` prints"
            " there; or `require_signature = false`"
        )
    if declared.exposure != record.declared_exposure:
        record.exposure, record.declared_exposure = declared.exposure or wire.Exposure(), declared.exposure
        audit(tx, "exposure", record.system_id, f"from the settings: {json.encode(record.exposure).decode()}")
    records.save_peer(tx, record)


def _settle_gateway(tx: Transaction, gateway: Gateway) -> None:
    """While there are peers, the gateway is a registered agent, and the key that they know is on record."""
    agent, policy = load_agent(tx, GATEWAY), records.load_policy(tx)
    registered = agent is not None and not agent.removed
    if not tx.one("SELECT 1 FROM federation_peers LIMIT 1"):
        if registered:
            remove_agent(tx, GATEWAY, "there are no peers")
        if policy.key_id is not None:
            records.save_policy(tx, structs.replace(policy, key_id=None))
        return
    if policy.key_id is None:
        records.save_policy(tx, structs.replace(policy, key_id=gateway.identity.key_id))
    if not registered:
        profile = Profile(name=GATEWAY, role=GATEWAY, description="Carries messages to and from peer systems.")
        save_agent(tx, agent := AgentRecord(GATEWAY, "system:gateway", profile, tx.now, tx.now, state="active"))
        data = {"agentId": GATEWAY, "name": GATEWAY, "role": GATEWAY, "agent": to_wire(agent)}
        tx.emit("agent_registered", data, source=GATEWAY, agents=[GATEWAY])
