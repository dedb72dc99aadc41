"""Metrics, their summaries, and the reports that show them."""
