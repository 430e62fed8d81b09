"""The log: every event and message, in one order."""
