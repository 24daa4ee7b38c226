"""Launches benchmark runs and keeps their results. The command line is the interface; every module is private."""
