"""The four-direction IRNN."""
