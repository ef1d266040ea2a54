from .local import local_workers as ray_workers

__all__ = ["ray_workers"]
