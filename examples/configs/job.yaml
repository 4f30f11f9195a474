# The same settings as job.toml.
transport: auto
overlap: true
strategy:
  name: size
  bucket_size: 8 MiB
telemetry:
  dir: runs/first
watchdog:
  warn_after: 30 s
  abort_after: 5 min
