"""Vertical and transfer runs, where the parties hold different columns and are joined by id."""
