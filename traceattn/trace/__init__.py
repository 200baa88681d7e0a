"""Files to event columns, and the formats that we store."""
