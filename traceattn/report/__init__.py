"""One analysed trace, and the frozen records that users get."""
