"""Keeps result records."""
