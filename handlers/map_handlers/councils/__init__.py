"""Councils."""

from map_server.extension import Extension

extension = Extension("councils")
