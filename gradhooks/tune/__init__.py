"""`gradhooks tune`: compares configs within one run of the user's script, and writes the fastest."""
