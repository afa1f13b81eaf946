"""The paper's algorithm in stock PyTorch: what relfast is timed against and tested against."""
