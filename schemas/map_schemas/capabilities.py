"""What a token's role lets its holder do. A role is a ceiling: the other permission layers still apply."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["admin", "agent", "observer", "peer"]


@dataclass(frozen=True, slots=True)
class Capability:
    """A flag, named `group.flag`, and the roles that hold it besides `admin`. A name with no dot is not advertised."""

    name: str
    roles: tuple[Role, ...] = ()

    def held_by(self, role: Role) -> bool:
        return role == "admin" or role in self.roles


ANYONE = Capability("anyone", ("agent", "observer", "peer"))  # Held before authentication too.
SESSION = Capability("session", ("agent", "observer", "peer"))
ADMINISTER = Capability("x-admin.canAdminister")

OBSERVE = Capability("observation.canObserve", ("agent", "observer"))
QUERY = Capability("observation.canQuery", ("agent", "observer"))
SEND = Capability("messaging.canSend", ("agent",))
RECEIVE = Capability("messaging.canReceive", ("agent", "observer"))
BROADCAST = Capability("messaging.canBroadcast", ("agent",))
REGISTER = Capability("lifecycle.canRegister", ("agent",))
SPAWN = Capability("lifecycle.canSpawn", ("agent",))
UNREGISTER = Capability("lifecycle.canUnregister", ("agent",))
STOP = Capability("lifecycle.canStop", ("agent",))
STEER = Capability("lifecycle.canSteer", ("agent",))
CREATE_SCOPES = Capability("scopes.canCreateScopes", ("agent",))
MANAGE_SCOPES = Capability("scopes.canManageScopes", ("agent",))
