"""S3: s3fs decides how to reach a bucket, and a lean client repeats its reads at a fraction of the CPU."""
