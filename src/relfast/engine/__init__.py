"""The training step. It is handed its parts, and knows no architecture, settings or folder."""
