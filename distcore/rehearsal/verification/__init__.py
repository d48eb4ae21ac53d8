"""``distcore verify``: run a script's first steps for real, in several ways that must all give the same weights."""
