"""The default word model."""
