"""Changing a session's capabilities."""

from map_server.extension import Extension

extension = Extension("permissions")
