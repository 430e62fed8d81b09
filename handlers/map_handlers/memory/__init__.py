"""Agents' memory."""

from map_server.extension import Extension

extension = Extension("memory")
