"""Bytes to event columns: compression, repair and the differences between torch versions."""
