"""Code that is copied into users' projects."""
