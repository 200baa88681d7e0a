"""The public functions and result classes. `traceattn` exports them; nothing else here is public."""
