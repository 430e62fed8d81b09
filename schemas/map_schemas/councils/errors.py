"""What a council refuses."""

from map_schemas.errors import MapError


class CouncilError(MapError):
    """A council does not allow it."""

    category = "resource"


class RoleTaken(CouncilError):
    """Another agent holds the seat; see `holder` and `open_roles`."""

    code = 90700

    @property
    def holder(self) -> str:
        return str(self.details["holder"])

    @property
    def open_roles(self) -> list[str]:
        return list(self.details["open_roles"])


class MissingSkills(CouncilError):
    """The claim lacks some of the role's `required_skills`; see `missing_skills`."""

    code = 90701

    @property
    def missing_skills(self) -> list[str]:
        return list(self.details["missing_skills"])


class SeatLimitReached(CouncilError):
    """The agent holds as many seats as the council allows."""

    code = 90702


class NotSeated(CouncilError):
    """The agent holds no such seat, or its fencing number is stale."""

    code = 90703


class CouncilClosed(CouncilError):
    """The council has expired, or was completed or cancelled."""

    code = 90704


class VoteClosed(CouncilError):
    """The proposal has been decided, or its deadline has passed."""

    code = 90705


class AlreadyVoted(CouncilError):
    """The seat has cast its ballot."""

    code = 90706
