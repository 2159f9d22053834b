"""Scores methods against ground truth, and presents the scores."""
