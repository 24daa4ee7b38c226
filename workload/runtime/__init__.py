"""Joins the nodes, runs the ranks and holds the clock."""
