"""Datasets on disk, and the stream of training samples drawn from them."""
