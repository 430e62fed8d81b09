"""Memory benchmarks, through a real socket. Run `make bench-memory DATA=path`."""
