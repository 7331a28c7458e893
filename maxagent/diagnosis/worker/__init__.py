"""What runs in the doctor's child processes."""
