"""A run: its plan, its loop, and its folder with the files in it."""
