"""Running users' code on samples: adapters to other libraries, lazy images, worker processes and collation."""
