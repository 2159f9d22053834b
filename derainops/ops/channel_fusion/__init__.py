"""Attention across channels."""
