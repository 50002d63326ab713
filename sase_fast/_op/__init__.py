"""From checked inputs to outputs: the choice of route, the registered ops and their derivative."""
