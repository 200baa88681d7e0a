"""What the measurements of `traceattn bench` mean, alone and for a recorded step."""
