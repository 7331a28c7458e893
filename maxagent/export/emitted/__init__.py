"""Code that is copied into exports."""
