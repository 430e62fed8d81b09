"""Councils: `x-council/*`. Fields are snake_case, times are RFC 3339, and an unknown param is refused."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from map_schemas.base import Id, JsonObject, Limit, Text
from map_schemas.capabilities import Capability
from map_schemas.errors import MapError
from map_schemas.method import Method

MOST_ROLES = 64
# In place of the id of an agent that the caller may not see.
HIDDEN = "(hidden)"

Status = Literal["forming", "active", "degraded", "expired", "completed", "cancelled"]
RemarkKind = Literal["proposal", "question", "agreement", "concern"]
Choice = Literal["yes", "no", "abstain"]
Abstentions = Literal["ignore", "against", "absent"]
Outcome = Literal["open", "accepted", "rejected", "no_quorum", "cancelled"]
VacancyReason = Literal["released", "lapsed", "dismissed"]

Name = Annotated[str, Meta(min_length=1, max_length=128, pattern=r"^[^\x00-\x1f\x7f]*$(?!\n)")]
Skills = Annotated[list[Id], Meta(max_length=256)]
Share = Annotated[float, Meta(ge=0, le=1)]
Duration = Annotated[float, Meta(gt=0, le=366 * 86_400)]
Address = Annotated[str, Meta(max_length=8192, pattern=r"^ucxl://[^\x00-\x20\x7f]+$(?!\n)")]

READ = Capability("x-council.canRead", ("agent", "observer"))
CONVENE = Capability("x-council.canConvene", ("agent",))
SERVE = Capability("x-council.canServe", ("agent",))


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


class Params(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


# Forming


class RoleParams(Params, kw_only=True):
    """Attributes:
    agent_name: The role's title.
    required: Ignored; the list that a role is in says whether it is a core one.
    skills: They rank candidates. Unset, they are those of the template's role of this name.
    required_skills: A claim that lacks one is refused.
    """

    role_name: Name
    agent_name: Id | None = None
    required: bool | None = None
    description: Text | None = None
    skills: Skills | None = None
    required_skills: Skills | None = None


Roles = Annotated[list[Name | RoleParams], Meta(max_length=MOST_ROLES)]


class CreateParams(Params, kw_only=True):
    """Attributes:
    bidding_seconds: Collect bids for this long, then seat everyone at once. Unset, the first claim wins.
    lease_seconds: How long a holder may be disconnected.
    """

    project_name: Id
    project_brief: str | None = None
    repository: Text | None = None
    metadata: JsonObject | None = None
    formation_deadline: datetime | None = None
    core_roles: Roles | None = None
    optional_roles: Roles | None = None
    template: Name | None = None
    bidding_seconds: Duration | None = None
    lease_seconds: Duration | None = None
    seats_per_agent: Annotated[int, Meta(ge=1, le=MOST_ROLES)] = 1
    council_id: Name | None = None
    ucxl_address: Annotated[Address, Meta(description="Made from the name and the id if unset")] | None = None
    created_at: datetime | None = None
    agent_id: Id | None = None


class Role(Struct, kw_only=True):
    role_name: str
    agent_name: str
    required: bool
    description: str
    skills: list[str]
    required_skills: list[str]
    ucxl_address: str


class Claim(Struct, kw_only=True):
    agent_id: str
    role_name: str
    capabilities: list[str]
    agent_name: str | None = None
    confidence: float | None = None
    reasoning: str | None = None
    endpoint: str | None = None
    p2p_addr: str | None = None


class Seat(Role, kw_only=True):
    """A role, and who holds it.

    Attributes:
        fence: It rises with each seating in the council, so a later holder always has a higher one.
    """

    agent_id: str | None = None
    assigned_at: datetime | None = None
    fence: int | None = None
    claim: Claim | None = None


class Project(Struct, kw_only=True):
    """What a council and its opportunity have in common.

    Attributes:
        open_roles: The names of the seats that can be claimed now.
        bidding_until: Set while claims are collected as bids.
    """

    council_id: str
    project_name: str
    project_brief: str | None
    repository: str | None
    metadata: JsonObject
    status: Status
    ucxl_address: str
    created_at: datetime
    formation_deadline: datetime
    open_roles: list[str]
    seats_per_agent: int
    lease_seconds: float
    bidding_until: datetime | None = None


class Council(Project, kw_only=True):
    core_roles: list[Seat]
    optional_roles: list[Seat]
    created_by: str
    scope_id: str
    conversation_id: str
    activated_at: datetime | None = None
    closed_at: datetime | None = None
    close_reason: str | None = None

    @property
    def seats(self) -> list[Seat]:
        return self.core_roles + self.optional_roles


class Opportunity(Project, kw_only=True, tag_field="type", tag="council.opportunity"):
    """The payload of the message that says that seats are open."""

    core_roles: list[Role]
    optional_roles: list[Role]

    @classmethod
    def of(cls, council: Council) -> "Opportunity":
        def roles(seats: list[Seat]) -> list[Role]:
            return [Role(**{name: getattr(seat, name) for name in Role.__struct_fields__}) for seat in seats]

        shared = {name: getattr(council, name) for name in Project.__struct_fields__}
        return cls(**shared, core_roles=roles(council.core_roles), optional_roles=roles(council.optional_roles))

    @property
    def vacancies(self) -> list[Role]:
        return [role for role in self.core_roles + self.optional_roles if role.role_name in self.open_roles]


class CouncilParams(Params, kw_only=True):
    council_id: Name


class ListParams(Params, kw_only=True):
    """Attributes:
    holder: Only councils in which this agent has a seat.
    open_seats: Only councils that have a seat to claim, or only those that have none.
    """

    status: Status | list[Status] | None = None
    holder: Id | None = None
    open_seats: bool | None = None
    limit: Limit | None = None
    cursor: Name | None = None


class CouncilPage(Struct):
    councils: list[Council]
    next_cursor: str | None = None


class CloseParams(CouncilParams, kw_only=True):
    """Without `status`, a council that is still forming is cancelled, and any other completed."""

    status: Literal["completed", "cancelled"] | None = None
    reason: Text | None = None


# Seats


class ClaimParams(CouncilParams, kw_only=True):
    """Without `capabilities`, those that the agent connected with count."""

    role_name: Name
    agent_id: Id | None = None
    agent_name: Id | None = None
    capabilities: Skills | None = None
    confidence: Share | None = None
    reasoning: Text | None = None
    endpoint: Text | None = None
    p2p_addr: Text | None = None


class Assignment(Struct, kw_only=True):
    """Attributes:
    status: `pending` for a bid, which is decided at `bidding_until`.
    system: The peer system that the council is on. The SDK fills it in.
    """

    status: Literal["accepted", "pending"]
    council_id: str
    role_name: str
    agent_id: str
    ucxl_address: str
    assigned_at: datetime | None = None
    fence: int | None = None
    lease_seconds: float | None = None
    scope_id: str | None = None
    conversation_id: str | None = None
    bidding_until: datetime | None = None
    system: str | None = None

    @classmethod
    def of(cls, council: Council, seat: Seat) -> "Assignment":
        assert seat.agent_id is not None
        return cls(
            status="accepted",
            council_id=council.council_id,
            role_name=seat.role_name,
            agent_id=seat.agent_id,
            ucxl_address=seat.ucxl_address,
            assigned_at=seat.assigned_at,
            fence=seat.fence,
            lease_seconds=council.lease_seconds,
            scope_id=council.scope_id,
            conversation_id=council.conversation_id,
        )


class SeatedParams(CouncilParams, kw_only=True):
    """Attributes:
    role_name: Which of its seats the agent acts from, if it has several.
    fence: Refuse the call unless the seat still has this fencing number.
    """

    agent_id: Id | None = None
    role_name: Name | None = None
    fence: Limit | None = None


class ReleaseParams(SeatedParams, kw_only=True):
    """With `dismiss`, the council's convener empties the seat `role_name`, whoever holds it."""

    dismiss: bool = False


# Working together


class DiscussParams(SeatedParams, kw_only=True):
    kind: RemarkKind
    text: Annotated[str, Meta(min_length=1)]
    in_reply_to: Id | None = None


class Remark(Struct, kw_only=True):
    """A turn of the council's conversation."""

    turn_id: str
    agent_id: str
    text: str
    created_at: datetime
    kind: str | None = None
    role_name: str | None = None
    in_reply_to: str | None = None


class PageParams(CouncilParams, kw_only=True):
    limit: Limit | None = None
    cursor: Id | None = None


class DiscussionParams(PageParams, kw_only=True):
    agent_id: Id | None = None


class RemarkPage(Struct):
    remarks: list[Remark]
    next_cursor: str | None = None


class ProposeParams(SeatedParams, kw_only=True):
    """Attributes:
    artifact: The address of an artifact that the vote accepts or rejects.
    quorum: The share of the seats that must cast a ballot.
    threshold: The share of the counted ballots that must be `yes`. At 0.5, a tie is rejected.
    abstentions: They count towards the quorum alone (`ignore`), as `no` (`against`), or not at all (`absent`).
    close_early: Close as soon as the remaining ballots cannot change the outcome.
    proposal_id: Choose it, and a repeated call opens nothing twice.
    """

    title: Annotated[str, Meta(min_length=1, max_length=1024)]
    description: Text | None = None
    artifact: Address | None = None
    quorum: Share = 0.5
    threshold: Annotated[float, Meta(gt=0, le=1)] = 0.5
    abstentions: Abstentions = "ignore"
    deadline: datetime | None = None
    close_early: bool = False
    proposal_id: Name | None = None


class Ballot(Struct, kw_only=True):
    role_name: str
    agent_id: str
    choice: Choice
    cast_at: datetime
    reason: str | None = None


class Tally(Struct):
    yes: int = 0
    no: int = 0
    abstain: int = 0


class Proposal(Struct, kw_only=True):
    """Attributes:
    electorate: The seats that have a ballot: the core ones, and the optional ones that were held at its opening.
    """

    proposal_id: str
    council_id: str
    title: str
    description: str | None
    artifact: str | None
    proposed_by: str
    status: Outcome
    quorum: float
    threshold: float
    abstentions: Abstentions
    close_early: bool
    electorate: list[str]
    ballots: list[Ballot]
    tally: Tally
    ucxl_address: str
    opened_at: datetime
    deadline: datetime
    closed_at: datetime | None = None


class VoteParams(SeatedParams, kw_only=True):
    proposal_id: Name
    choice: Choice
    reason: Annotated[str, Meta(max_length=2000)] | None = None


class ProposalParams(CouncilParams, kw_only=True):
    proposal_id: Name


class ListProposalsParams(PageParams, kw_only=True):
    status: Outcome | None = None


class ProposalPage(Struct):
    proposals: list[Proposal]
    next_cursor: str | None = None


class SubmitParams(SeatedParams, kw_only=True):
    """`content` is text or any JSON. A name that is used again makes a new version."""

    name: Id
    content: Any
    type: Name = "document"
    media_type: Name | None = None
    description: Text | None = None
    metadata: JsonObject | None = None


class Artifact(Struct, kw_only=True):
    """Attributes:
    content_hash: `sha256:` and the digest of the text in UTF-8, or of the JSON, compact and with sorted keys.
    status: `submitted`, `proposed` while it is voted on, then `accepted` or `rejected`.
    content: Only `artifacts/get` fills it in.
    """

    council_id: str
    name: str
    type: str
    version: int
    ucxl_address: str
    content_hash: str
    size: int
    media_type: str
    description: str | None
    metadata: JsonObject
    submitted_by: str
    role_name: str
    submitted_at: datetime
    status: Literal["submitted", "proposed", "accepted", "rejected"] = "submitted"
    proposal_id: str | None = None
    content: Any = None


class ListArtifactsParams(PageParams, kw_only=True):
    """Without `all_versions`, the latest version of each."""

    type: Name | None = None
    name: Id | None = None
    all_versions: bool = False


class ArtifactPage(Struct):
    artifacts: list[Artifact]
    next_cursor: str | None = None


class GetArtifactParams(Params, kw_only=True):
    """By `ucxl_address`, or by `council_id` and `name`. Without a version, the latest."""

    ucxl_address: Address | None = None
    council_id: Name | None = None
    name: Id | None = None
    version: Limit | None = None


_ANYWHERE = {"repeatable": True, "federated": True}

CREATE = Method("x-council/create", CreateParams, Council, CONVENE, "Form a council, and tell every agent.")
GET = Method("x-council/get", CouncilParams, Council, READ, "A council, with its seats and claims.", **_ANYWHERE)
LIST = Method("x-council/list", ListParams, CouncilPage, READ, "A page of councils, oldest first.", **_ANYWHERE)
CLOSE = Method("x-council/close", CloseParams, Council, CONVENE, "Complete or cancel a council.", repeatable=True)
CLAIM = Method("x-council/claim", ClaimParams, Assignment, SERVE, "Take a seat, or bid for it.", **_ANYWHERE)
RELEASE = Method("x-council/release", ReleaseParams, Council, SERVE, "Give a seat or a bid up.", federated=True)
DISCUSS = Method("x-council/discuss", DiscussParams, Remark, SERVE, "Add to the deliberation.", federated=True)
DISCUSSION = Method(
    "x-council/discussion", DiscussionParams, RemarkPage, READ, "A page of the deliberation.", **_ANYWHERE
)
PROPOSE = Method("x-council/propose", ProposeParams, Proposal, SERVE, "Open a vote.", federated=True)
VOTE = Method("x-council/vote", VoteParams, Proposal, SERVE, "Cast a seat's ballot.", **_ANYWHERE)
GET_PROPOSAL = Method(
    "x-council/proposals/get", ProposalParams, Proposal, READ, "A proposal, with its ballots.", **_ANYWHERE
)
LIST_PROPOSALS = Method(
    "x-council/proposals/list", ListProposalsParams, ProposalPage, READ, "A page of proposals.", **_ANYWHERE
)
SUBMIT_ARTIFACT = Method(
    "x-council/artifacts/submit", SubmitParams, Artifact, SERVE, "Deliver a version of an artifact.", **_ANYWHERE
)
LIST_ARTIFACTS = Method(
    "x-council/artifacts/list", ListArtifactsParams, ArtifactPage, READ, "A page of artifacts.", **_ANYWHERE
)
GET_ARTIFACT = Method(
    "x-council/artifacts/get", GetArtifactParams, Artifact, READ, "An artifact, with its content.", **_ANYWHERE
)
