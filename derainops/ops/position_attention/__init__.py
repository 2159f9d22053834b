"""Attention of each pixel to all pixels."""
