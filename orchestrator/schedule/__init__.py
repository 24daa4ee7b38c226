"""Runs a spec every night from a CronJob."""
