"""What a conversation refuses."""

from map_schemas.errors import MapError


class MailError(MapError):
    """A conversation does not allow it."""

    category = "mail"


class ConversationNotFound(MailError):
    """There is no such conversation, or the caller may not know of it."""

    code = 10000


class ConversationClosed(MailError):
    """The conversation takes no more changes."""

    code = 10001


class NotAParticipant(MailError):
    """The caller has not joined the conversation, or has left it."""

    code = 10002


class MailPermissionDenied(MailError):
    """The caller's permissions in the conversation forbid it."""

    code = 10003


class TurnNotFound(MailError):
    """There is no such turn in the conversation, or the caller may not see it."""

    code = 10004


class ThreadNotFound(MailError):
    """There is no such thread in the conversation, or the caller may not see its root."""

    code = 10005


class InvalidTurnContent(MailError):
    """The content type is unknown, or the content does not fit it."""

    code = 10006


class AlreadyJoined(MailError):
    """That participant is in the conversation already."""

    code = 10007


class InvitationRequired(MailError):
    """The conversation can be entered by invitation only."""

    code = 10008


class HistoryAccessDenied(MailError):
    """The caller may not read this conversation's past turns."""

    code = 10009


class ParentConversationNotFound(MailError):
    """There is no such parent conversation."""

    code = 10010
