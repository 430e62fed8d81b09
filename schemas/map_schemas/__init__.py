"""MAP's wire types, method declarations and errors. No I/O."""

__version__ = "0.1.0"
