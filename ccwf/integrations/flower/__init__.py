"""Apps that were written for Flower: reading them into jobs, and running them with the real `flwr` package."""
