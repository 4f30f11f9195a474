"""On CPU, send a tied embedding's dense part sooner.

The output layer's two products are the first large job of backward, and the link idles until they are done.
So the table's is computed first, straight into its bucket, and its first rows leave while the others follow.
"""
