"""Reads and writes photos and video."""
