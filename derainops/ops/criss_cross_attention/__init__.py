"""Criss-cross attention, with and without depth."""
