"""Sockets: WebSocket, HTTP and TLS."""
