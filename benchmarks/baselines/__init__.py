"""Baseline implementations and runners for peer tools."""
