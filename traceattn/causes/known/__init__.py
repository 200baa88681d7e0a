"""One file for each cause. The registry finds every subclass of `Cause` here."""
