"""Timed saves and loads of a sharded checkpoint. `trained` and `model_free` are the two ways in."""
