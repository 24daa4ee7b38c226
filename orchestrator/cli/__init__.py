"""Parses arguments, calls and prints."""
