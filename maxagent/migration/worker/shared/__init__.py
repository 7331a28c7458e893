"""What the children of both frameworks do alike."""
