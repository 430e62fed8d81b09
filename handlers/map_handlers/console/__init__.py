"""The live console: its files, and the tickets that sign a browser in. The page itself is an ordinary MAP client."""

from map_handlers.console import files, tickets
from map_server.extension import Extension

extension = Extension("console").include(files.part, tickets.part)
