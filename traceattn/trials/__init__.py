"""Which fixes to try on a script, and what the runs say of each."""
