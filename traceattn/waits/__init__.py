"""What the host did, why the device idled, the parts of a step and its bound."""
