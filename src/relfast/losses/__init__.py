"""The losses' and penalties' names, their argument checks, and what the fused ops and the reference share."""
