"""Checkpoints of agents' work."""

from map_server.extension import Extension

extension = Extension("trajectory")
