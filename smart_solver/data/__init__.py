"""Files to puzzles."""
