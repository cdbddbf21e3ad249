"""`Objective`: from the terms to the named scalars, of a batch or of its parts."""
