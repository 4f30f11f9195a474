# Buckets by parameter name. The first match wins, and all other parameters share one more bucket.
strategy:
  name: groups
  groups:
    - ["head.*", "norm.*"]
    - ["blocks.[2-3].*"]
    - ["blocks.[0-1].*"]
