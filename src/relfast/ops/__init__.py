"""The fused ops and the closed-form gradients. Nothing here knows of the trainer."""
