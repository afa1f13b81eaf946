"""Where images come from, and how batches of them reach the step."""
