"""A stand-in for the JobSet controller and its admission webhooks, as of JobSet v0.12."""
