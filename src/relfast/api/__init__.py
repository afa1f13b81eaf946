"""The Python interface to the trainer and the scores. `relfast` itself exports it."""
