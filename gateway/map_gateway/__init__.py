"""Federation: the gateway agent, links, envelopes, exposure and the outbox."""

from map_server.extension import Extension

extension = Extension("federation")
