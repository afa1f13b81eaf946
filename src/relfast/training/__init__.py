"""The step, the ways to make it fast, and the loop around it."""
