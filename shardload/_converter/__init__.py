"""Plan independent tasks, run them, and commit the result. No torch here."""
