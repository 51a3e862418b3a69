"""q and its update for many states and runs at once, in the form that suits each kind of map."""
