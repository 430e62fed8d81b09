"""The log as subscribers see it: filters, live events, catch-up and replay."""
