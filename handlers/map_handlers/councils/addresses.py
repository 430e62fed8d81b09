"""`ucxl://PROJECT:council@COUNCIL/`, and what lies under it."""

import re
from urllib.parse import quote, unquote

from map_schemas.councils import Council
from map_schemas.errors import InvalidParams
from map_schemas.skills import words

_ARTIFACT = re.compile(r"ucxl://[^/@]*@([^/]+)/artifacts/([^?#]+)(?:\?version=([1-9][0-9]{0,14}))?")


def of_council(project_name: str, council_id: str) -> str:
    project = "-".join(words(project_name))[:64] or "project"
    return f"ucxl://{quote(project, safe='')}:council@{quote(council_id, safe='')}/"


def of_role(council_address: str, role_name: str) -> str:
    return f"{council_address.partition('#')[0]}#{quote(role_name, safe='')}"


def of_proposal(council: Council, proposal_id: str) -> str:
    return f"{of_council(council.project_name, council.council_id)}decisions/{quote(proposal_id, safe='')}"


def of_artifact(council: Council, name: str, version: int) -> str:
    """Never under an address that the convener chose: that one need not say which council it is."""
    return f"{of_council(council.project_name, council.council_id)}artifacts/{quote(name)}?version={version}"


def parse_artifact(address: str) -> tuple[str, str, int | None]:
    """The council's id, the artifact's name, and its version if it has one."""
    match = _ARTIFACT.fullmatch(address)
    if match is None or "%00" in address:
        raise InvalidParams(f"{address!r} is not like ucxl://PROJECT:council@COUNCIL/artifacts/NAME?version=1")
    return unquote(match[1]), unquote(match[2]), int(match[3]) if match[3] else None
