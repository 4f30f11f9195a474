"""Find out why a rank waits for one of the reducer's own transfers or control rounds."""
