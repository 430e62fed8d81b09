"""The `mapnode` command."""
