"""Direct TCP: all-reduce on connections of our own, which take less CPU time than Gloo does."""
