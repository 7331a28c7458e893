"""What the Tunix scripts beside this folder share. maxagent wrote it, and it is yours to edit."""
