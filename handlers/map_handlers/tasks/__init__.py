"""Tasks."""

from map_server.extension import Extension

extension = Extension("tasks")
