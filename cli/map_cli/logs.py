"""The node's log, on standard error: lines for people, or JSON for a collector."""

import logging
from datetime import UTC, datetime

from map_cli.output import compact, printable

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class TextFormatter(logging.Formatter):
    """What a client wrote can neither forge a line nor restyle the terminal."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(printable, super().format(record).split("\n")))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        fields |= {name: str(value) for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        # A file name that is not UTF-8 holds lone surrogates, which JSON cannot.
        return compact({name: text.encode(errors="backslashreplace").decode() for name, text in fields.items()})


def json_line(message: str, **fields: object) -> str:
    return JsonFormatter().format(
        logging.makeLogRecord({"name": "mapnode", "levelname": "INFO", "msg": message, **fields})
    )


def configure(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("mapnode").setLevel(level.upper())
