"""The operator's methods."""

from msgspec import structs

from map_gateway import invites, outbox, pairing, records
from map_gateway.gateway import Gateway
from map_gateway.keys import key_id
from map_gateway.roster import NOTHING
from map_schemas import federation as wire
from map_schemas.base import Empty
from map_schemas.errors import InvalidState, SystemNotFound
from map_server.extension import Call, Extension
from map_server.storage.transaction import Transaction

part = Extension("admin")

_MOST_SHOWN = 50


@part.handles(wire.LIST_PEERS)
async def list_peers(call: Call, params: Empty) -> wire.PeerList:
    return await _listed(call)


async def _listed(call: Call) -> wire.PeerList:
    gateway = call.node.service(Gateway)
    queued = await call.store.read(outbox.lengths)
    peers = [
        wire.PeerInfo(
            *(peer.id, peer.record.name, gateway.links.is_up(peer.hop), peer.exposure, queued.get(peer.id, 0)),
            declared=peer.declared,
            endpoint=peer.endpoint,
            via=peer.settings.via,
            key_id=key_id(peer.record.pins[-1].public_key) if peer.record.pins else None,
            shows=peer.record.shows,
            problem=peer.record.problem,
        )
        for _, peer in sorted(gateway.roster.peers.items())
    ]
    return wire.PeerList(gateway.id, records.merged(NOTHING, gateway.roster.policy.exposure), peers)


@part.handles(wire.SHOWN_TO_PEER)
def shown_to_peer(call: Call, params: wire.PeerParams) -> wire.ShownToPeer:
    gateway, directory = call.node.service(Gateway), call.node.directory
    shown = gateway.shown(gateway.roster.find(params.peer).id)
    agents, scopes = [*filter(shown.agent, directory.sorted_ids)], sorted(filter(shown.scope, directory.scopes))
    return wire.ShownToPeer(agents[:_MOST_SHOWN], len(agents), scopes[:_MOST_SHOWN], len(scopes))


@part.handles(wire.INVITE_PEER)
async def invite(call: Call, params: wire.InviteParams) -> wire.InviteResult:
    return await invites.invite(call.node.service(Gateway), params)


@part.handles(wire.JOIN_PEER)
async def join(call: Call, params: wire.JoinParams) -> wire.PeerInfo:
    system_id = await invites.join(call.node.service(Gateway), params)
    return next(peer for peer in (await _listed(call)).peers if peer.system_id == system_id)


@part.handles(wire.EXPOSE, exclusive=True)
async def expose(call: Call, params: wire.ExposeParams) -> wire.PeerList:
    system_id = params.peer and call.node.service(Gateway).roster.find(params.peer).id
    if params.reset or params.exposure != wire.Exposure():
        await call.store.write(pairing.expose, system_id, params)
    return await _listed(call)


@part.handles(wire.REMOVE_PEER, exclusive=True)
async def remove(call: Call, params: wire.PeerParams) -> Empty:
    gateway = call.node.service(Gateway)
    try:
        peer = gateway.roster.find(params.peer)
    except SystemNotFound:
        if await call.store.write(invites.withdraw, {params.peer}):
            return Empty()
        raise
    if any(peer.id in (declared.system_id, declared.via) for declared in gateway.settings.peers):
        raise InvalidState(f"the settings name {peer.id!r} under [federation]; take it out there, and restart the node")

    def unpair(tx: Transaction) -> None:
        invites.withdraw(tx, {peer.id, peer.record.name})
        pairing.remove(tx, gateway, peer.id)

    await call.store.write(unpair)
    return Empty()


@part.handles(wire.AUDIT)
async def audit(call: Call, params: wire.AuditQuery) -> wire.AuditTrail:
    named = {peer.record.name: peer.id for peer in call.node.service(Gateway).roster.peers.values()}
    query = structs.replace(params, peer=named.get(params.peer or "", params.peer))
    return await call.store.read(records.audit_page, query)


@part.handles(wire.SHOW_KEY)
def show_key(call: Call, params: Empty) -> wire.KeyInfo:
    return _key_info(call.node.service(Gateway))


@part.handles(wire.ROTATE_KEY, exclusive=True)
async def rotate_key(call: Call, params: Empty) -> wire.KeyInfo:
    gateway = call.node.service(Gateway)
    await gateway.rotate_key()
    return _key_info(gateway)


def _key_info(gateway: Gateway) -> wire.KeyInfo:
    return wire.KeyInfo(gateway.id, gateway.identity.key_id, gateway.identity.public_key)
