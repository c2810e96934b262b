"""Each workload is given new services, and yields its samples."""
